"""The JSON Schema of experiment files, checked with the jsonschema library against squall's validation."""

import json
import re
import runpy
from pathlib import Path

import pytest
import yaml
from hypothesis import given, strategies as st
from jsonschema import Draft202012Validator

import squall
from project_paths import ROOT
from squall.config.example_registry import list_example_paths
from squall.config.experiment import Experiment
from squall.config.json_schema import build_schema
from squall.planning.loader import load_plan
from squall.planning.stored_settings import dump_settings
from squall_core.errors import BadSetting

SCHEMA = build_schema()
VALIDATOR = Draft202012Validator(SCHEMA)


def parse_experiment(text):
    """Parse `text` as YAML 1.1, in which 1e-6 is a string, and add a default task."""
    return {"task": "microgrid"} | yaml.safe_load(text)


def resolve_reference(reference):
    return SCHEMA["$defs"][reference["$ref"].rpartition("/")[2]]


def is_accepted_by_squall(tree):
    try:
        Experiment.validate_section("", tree)
    except BadSetting:
        return False
    return True


def test_schema_conforms_to_draft_2020_12():
    Draft202012Validator.check_schema(SCHEMA)


def test_packaged_schema_and_reference_page_are_up_to_date():
    schema_path = Path(squall.__file__).with_name("experiment.schema.json")
    assert json.loads(schema_path.read_text("utf-8")) == SCHEMA, "run `make reference`"
    expected_page = runpy.run_path(str(ROOT / "scripts/reference.py"))["Reference"](SCHEMA).text
    assert (ROOT / "docs/reference.md").read_text("utf-8") == expected_page, "run `make reference`"


def test_every_key_has_a_description():
    undocumented_keys = [
        f"{name}.{key}"
        for name, section in {"Experiment": SCHEMA, **SCHEMA["$defs"]}.items()
        for key, key_schema in section.get("properties", {}).items()
        if key_schema and not key_schema.get("description")
    ]
    assert not undocumented_keys, "add a docstring under each of these fields"


@pytest.mark.parametrize("name", list_example_paths())
def test_schema_accepts_example_and_its_defaults_match_the_resolved_settings(name):
    raw_settings = yaml.safe_load(list_example_paths()[name].read_text("utf-8"))
    resolved_settings = dump_settings(load_plan(name, check_data=False))
    VALIDATOR.validate(raw_settings)
    VALIDATOR.validate(resolved_settings)
    for section in ("task", "learner", "exchange"):
        kind_reference = resolve_reference(SCHEMA["properties"][section])["x-kinds"][resolved_settings[section]["kind"]]
        defaults = {
            key: key_schema["default"]
            for key, key_schema in resolve_reference(kind_reference)["properties"].items()
            if key_schema.get("default") is not None and key not in raw_settings.get(section, ())
        }
        assert defaults == {key: resolved_settings[section][key] for key in defaults}, (
            "annotate a field with DerivedDefault if its default depends on other keys"
        )


@pytest.mark.parametrize(
    "text",
    [
        "network: {delay: 0ms..20ms, loss: 10%, jitter: 0, duplicate: 0.1, rate: 10 Mbit/s, burst: 3}",
        "network: {radio: {power: 1w, noise: 1e-13W, distance: 30m..50m}, rate: fading, reorder: 1e-3}",
        "network: {links: [{from: 0, to: server, loss: 100%}]}",
        "exchange: {kind: push-sum, graph: {kind: ring}}",
        "exchange: {kind: rounds, air: {power_control: inversion}}",
        "network: wifi",
        "network:",
        "stop: {steps: '500_000', time: 1.5min, score: 1e3}",
        "{name: 2024, agents: 6, speeds: [1, 0.25], requirements: pyserial>=3.5}",
        "faults: [{at: 5s, for: 10s, partition: [[0, 1], 2]}, {crash: agent-2}, {cut: [0, 1]}]",
        "{Seed: 1, exchange: {kind: Push_Sum, local-steps: 2, graph: RING}}",
        "exchange: {edges: [[0, 1], [1, 0]]}",
        "exchange: {kind: rounds, local_steps: adaptive, significance: 20%, air: {silence: 1%}}",
        "task: {kind: gymnasium, env: CartPole-v1, kwargs: {any: [1]}}",
        "{task: {kind: pong, variants: v1.0}, learner: {kind: a3c, practice: shared}}",
        "{task: {kind: dataset, file: a.csv, label: 3, ignore: id}, learner: {kind: svm, batch: full}}",
        "task: {kind: 'squall_envs.average:AverageSettings', size: 3}",
        "learner: squall_agent.learners.constant:ConstantLearnerSettings",
    ],
)
def test_schema_and_squall_accept_valid_settings(text):
    assert is_accepted_by_squall(parse_experiment(text))
    VALIDATOR.validate(parse_experiment(text))


@pytest.mark.parametrize(
    "text",
    [
        "agnets: 3",
        "agents: 0",
        "agents: 10001",
        "agents: many",
        "task: microgird",
        "task: {kind: microgird}",
        "task: {kind: microgrid, coppies: 3}",
        "task: {kind: microgrid, size: 3}",
        "task: {kind: gymnasium}",
        "exchange: {grahp: ring}",
        "exchange: {kind: push-sum, graph: rign}",
        "network: {faults: [jammer]}",
        "exchange: {kind: rounds, uplink: analog}",
        "exchange: {kind: rounds, air: {silense: 1%}}",
        "network: {los: 10%}",
        "network: {loss: 10}",
        "network: {delay: 20}",
        "network: {delay: 20W}",
        "network: {links: [{form: 0}]}",
        "faults: [{crash: 1, during: 5s}]",
        "stop: 500",
    ],
)
def test_schema_and_squall_reject_invalid_settings(text):
    assert not is_accepted_by_squall(parse_experiment(text))
    assert not VALIDATOR.is_valid(parse_experiment(text))


def test_schema_requires_a_task():
    assert not VALIDATOR.is_valid({"agents": 3})


@given(st.from_regex(r"(1|2\.5|1_000|1e-3|\.5|x) ?(ms|MS|s|min|us|µs|h|W|%|)", fullmatch=True))
def test_schema_and_squall_accept_the_same_durations(duration):
    tree = {"task": "microgrid", "stop": {"time": duration}}
    assert VALIDATOR.is_valid(tree) == is_accepted_by_squall(tree)


def test_reference_page_anchors_are_unique_and_its_links_resolve():
    page = (ROOT / "docs/reference.md").read_text("utf-8")
    anchors = [re.sub(r"[^\w-]", "", title.replace(" ", "-")) for title in re.findall("^#+ (.*)", page, re.M)]
    assert set(re.findall(r"\]\(#(.*?)\)", page)) <= set(anchors)
    assert len(anchors) == len(set(anchors))
