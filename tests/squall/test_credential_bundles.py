"""The bundles that `squall certs` writes."""

from pathlib import Path

from commands import invoke_cli


def test_bundle_files_are_accessible_only_to_their_owner():
    assert invoke_cli("certs", "average", "agents=2", "stop.rounds=100").returncode == 0
    assert {path.stat().st_mode & 0o077 for path in Path("certs").glob("*/*")} == {0}
