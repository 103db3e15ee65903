"""Resolution and validation of the `network` section."""

from pathlib import Path

import pytest

import squall
from squall.config.yaml_io import to_yaml
from squall.planning.loader import load_plan
from squall.planning.stored_settings import compute_fingerprint, dump_settings


def test_ideal_network_has_no_proxy_unless_requested():
    experiment = {"agents": 2, "task": "average"}
    assert "proxy" not in load_plan(experiment | {"network": {}}).topology.nodes
    assert "proxy" in load_plan(experiment | {"network": {"proxy": True}}).topology.nodes


def test_explicit_keys_override_presets_and_links_round_trip_through_a_stored_experiment():
    Path("up.trace").write_text("3\n")
    links = [{"from": 0, "preset": "satellite"}, {"to": 1, "trace": "up.trace"}, {"from": 2, "radio": {"power": "1mW"}}]
    network = {"preset": "LTE", "delay": "5ms", "radio": {"distance": "1km"}, "links": links}
    plan = load_plan({"agents": 3, "task": "average", "network": network})
    assert (plan.links[1, 0].delay.high, plan.links[1, 0].rate) == (0.005, 12e6)
    assert (plan.links[0, 1].delay.high, plan.links[0, 1].rate, plan.links[0, 1].trace) == (0.279, None, "up.trace")
    assert (plan.links[2, 0].radio.power, plan.links[2, 0].radio.distance.low) == (0.001, 1000)

    Path("stored.yaml").write_text(to_yaml(dump_settings(plan)))
    assert load_plan("stored.yaml", ["network.preset=lan"]).links[1, 0].delay.high == 0.00025
    stored_plan = load_plan("stored.yaml")
    assert compute_fingerprint(stored_plan) == compute_fingerprint(plan)
    stored_links = [link.model_dump() for link in stored_plan.links.values()]
    assert stored_links == [link.model_dump() for link in plan.links.values()]


@pytest.mark.parametrize(
    ("network", "message"),
    [
        ({"rate": 10}, r"network.rate: 10 needs a unit. Write 10Mbit/s"),
        ({"rate": "10MB/s"}, r"network.rate: 'MB/s' is not a unit of rate"),
        ({"rate": "fading"}, r"network.rate: .* Add `radio: \{\}`"),
        ({"burst": 3}, r"network.burst: .* Add `loss`"),
        ({"loss": "90%", "burst": 2}, r"network.burst: length=2 is too short .* expected at least 9"),
        ({"links": [{"trace": "none.trace"}]}, r"network.links.0.trace: .*none.trace: no such file"),
        ({"trace": "bad.trace"}, r"network.trace: .*bad.trace: line 3: 2 comes after 5"),
        ("5g", r"network.preset: unknown value '5g'"),
    ],
)
def test_invalid_link_setting_is_rejected_with_its_key(network, message):
    Path("bad.trace").write_text("1\n5\n2\n")
    with pytest.raises(squall.BadInput, match=message):
        load_plan({"task": "average", "network": network})


def test_multiple_proxies_with_an_analog_uplink_are_rejected():
    with pytest.raises(squall.BadInput, match=r"network\.proxies: .* an analog uplink, which needs a single proxy"):
        load_plan("average", ["exchange={kind: rounds, uplink: over-the-air}", "network.proxies=2"])
