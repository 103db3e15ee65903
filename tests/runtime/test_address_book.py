"""The order of the addresses at which a node tries to connect to a peer."""

import pytest

from squall_runtime.rpc.address_book import AddressBook, resolve_peer_address


@pytest.mark.parametrize(
    ("source_address", "listen_address", "expected_addresses"),
    [
        ("ipv4:10.0.0.7:5555", "0.0.0.0:7410", ["10.0.0.7:7410"]),
        ("ipv6:%5Bfd00::7%5D:5555", "[::]:7410", ["[fd00::7]:7410"]),
        ("ipv4:127.0.0.1:5555", "0.0.0.0:7403", ["laptop:7403"]),
        ("ipv4:10.0.0.7:5555", "unix:/tmp/socket", []),
    ],
    ids=["ipv4", "ipv6", "monitor-host", "unix-socket"],
)
def test_address_observed_by_the_monitor_precedes_the_configured_one(
    source_address, listen_address, expected_addresses
):
    address_book = AddressBook({"monitor": "laptop:7400", "peer": "configured:1"})
    address_book.observed["peer"] = resolve_peer_address(source_address, listen_address) or ""
    assert address_book.list_candidates("peer") == [*expected_addresses, "configured:1"]
