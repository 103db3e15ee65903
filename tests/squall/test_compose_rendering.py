"""The text of generated Docker Compose files."""

from ruamel.yaml import YAML

from commands import invoke_cli
from project_paths import ROOT
from squall.deployment.compose import render_repository_compose_file


def test_committed_compose_file_matches_its_template():
    assert (ROOT / "docker-compose.yml").read_text() == render_repository_compose_file(), "run `make compose-file`"


def test_override_is_escaped_against_yaml_syntax_and_compose_interpolation():
    override = """name='a: "${HOME}" #b'"""
    services = YAML(typ="safe").load(invoke_cli("compose", "average", override).stdout)["services"]
    assert services["setup"]["command"][-1] == override.replace("$", "$$")
