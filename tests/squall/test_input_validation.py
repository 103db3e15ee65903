"""Invalid input is rejected before the run, with a message that names the key and the fix."""

from pathlib import Path

import numpy as np
import pytest

import reference_mdps
import squall
from commands import invoke_cli
from run_without_report import run_without_report
from squall.planning.loader import load_plan

PLAIN_YAML = "task: {kind: microgrid}\nnetwork:\n  delay: 0ms..20ms\n  loss: 10%\nstop: {steps: 5000}\n"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("netwrok: {}", "netwrok: unknown key. Did you mean 'network'?"),
        ("network: {los: 10%}", "network.los: unknown key. Did you mean 'loss'?"),
        ("exchange: {kind: pushsum}", "exchange.kind: unknown kind 'pushsum'. Did you mean 'push-sum'?"),
        ("network: {delay: 20}", "network.delay: 20 needs a unit. Write 20ms"),
        ("network: {delay: 0..20}", "network.delay: 20 needs a unit"),
        ("network: {loss: 10}", "network.loss: 10 needs a unit. Write 10%"),
        ("network: {radio: {power: 1}}", "network.radio.power: 1 needs a unit. Write 1W"),
        ("network: {delay: 9ms..1ms}", "Write 1ms..9ms"),
        ("network: {links: [{from: 1, to: 0, loss: 5%}]}", "network.links.0: matches no link"),
        ("agents: 3\nexchange: {edges: [[0, 1], [1, 2], [2, 1]]}", "agent 1 cannot reach agent 0"),
        ("exchange: {edges: [[0, 6]]}", "exchange.edges: edge [0, 6] is out of range"),
        ("speeds: [1, 1]", "speeds: expected 6 entries, one per agent; got 2"),
        ("agents: 1000000", "agents: should be less than or equal to 10000"),
        ("stop: {steps: -5}", "stop.steps: should be greater than or equal to 1"),
        ("learner: ppo", "learner.kind: learner 'ppo' needs the task 'gymnasium'"),
        (
            "exchange: {kind: rounds, air: {silence: 1%, threshold: 0.1}}",
            "exchange.air.threshold: `silence` and `threshold` are mutually exclusive",
        ),
        ("exchange: {kind: rounds, deadline: 5}", "exchange.deadline: 5 needs a unit"),
        ("learner: idle", "learner.kind: learner 'idle' needs the task 'average'"),
        ("seed: 1\nseed: 2", "line 3: found duplicate key"),
        ("seed: [1", "Expected YAML in UTF-8"),
        pytest.param("seed: " + "[" * 5000, "input.yaml", id="excessive-nesting"),
    ],
)
def test_invalid_setting_is_rejected_with_the_file_key_and_fix(line, message):
    Path("input.yaml").write_text(f"task: microgrid\n{line}\n")
    with pytest.raises(squall.BadInput) as exc_info:
        squall.run("input.yaml")
    assert str(exc_info.value).startswith("input.yaml: ")
    assert message in str(exc_info.value)
    assert not Path("runs").exists()


def test_null_kind_selects_the_default_kind():
    assert load_plan("microgrid", ["exchange.kind="]).experiment.exchange.kind == "push-sum"


def test_yaml_alias_expansion_above_limit_is_rejected():
    levels = [f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]" for n in range(1, 12)]
    Path("aliases.yaml").write_text("\n".join(["a0: &a0 [1]", *levels]))
    with pytest.raises(squall.BadInput, match="exceed 1,000,000 values"):
        load_plan("aliases.yaml")


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (
            lambda transitions, rewards: (transitions, rewards[:, :2]),
            r"'rewards' has shape \[2, 2, 2, 2\].*= \[2, 3, 2, 2\]",
        ),
        (lambda transitions, rewards: (transitions[..., :2], rewards), "'transitions' has shape"),
        (lambda transitions, rewards: (transitions * [1, 1, 0], rewards), r"the row transitions\[0, 0, 0\] sums to"),
        (lambda transitions, rewards: (transitions - [1, -1, 0], rewards), "expected a value >= 0"),
        (lambda transitions, rewards: (transitions, rewards * np.nan), "expected a finite number"),
        (lambda transitions, rewards: (transitions, rewards.astype(object)), "real numbers"),
    ],
    ids=["reward-shape", "transition-shape", "row-sum", "negative-probability", "nan-reward", "object-dtype"],
)
def test_invalid_mdp_table_is_rejected(corrupt, message):
    arrays = corrupt(*reference_mdps.build_dense_mdp(np.random.default_rng(0), 3, (2, 2)))
    with pytest.raises(squall.BadInput, match=f"task.file: t.npz: .*{message}"):
        squall.run({"task": reference_mdps.save_mdp(Path("t.npz"), *arrays)})


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ({"env": "mpe2.simple_spread_v4", "kwargs": {"continuous_actions": True}}, "Discrete actions"),
        ({"env": "mpe2.simple_spread_v4", "kwargs": {"nope": 1}}, "Check `env` and `kwargs`"),
        ({"env": "no_such_module"}, "cannot load"),
    ],
)
def test_invalid_pettingzoo_environment_is_rejected(task, message):
    with pytest.raises(squall.BadInput, match=message):
        load_plan({"task": {"kind": "pettingzoo", **task}})


@pytest.mark.parametrize(
    "arguments", [["run", "microgird"], ["run", "microgrid", "network.delay=5"], ["run", "average", "--on", "cloud"]]
)
def test_invalid_argument_exits_with_code_2_and_one_error_line(arguments):
    process = invoke_cli(*arguments)
    assert (process.returncode, process.stdout, len(process.stderr.splitlines())) == (2, "", 1)


def test_existing_run_is_not_overwritten():
    run_without_report("average", out="existing")
    initial_files = {path: path.read_bytes() for path in Path("existing").rglob("*.*")}
    process = invoke_cli("run", "microgrid", "--out", "existing")
    assert process.returncode == 2
    assert "already contains a run" in process.stderr
    assert {path: path.read_bytes() for path in Path("existing").rglob("*.*")} == initial_files


@pytest.mark.parametrize(
    "content",
    [
        PLAIN_YAML.replace("\n", "\r\n").encode("utf-8-sig"),
        PLAIN_YAML.encode("utf-16"),
        PLAIN_YAML.upper().encode(),
        ("# A title\n\n---\n" + PLAIN_YAML.replace("\n", "  \n\n")).encode(),
        PLAIN_YAML.replace("0ms..20ms", "0 .. 0.02 s").replace("10%", "0.1").replace("5000", "5e3").encode(),
        b'{"task": "microgrid", "network": {"delay": "0ms..20ms", "loss": "10 %"}, "stop": {"steps": 5000}}',
    ],
    ids=["crlf-and-bom", "utf-16", "upper-case", "comment-and-whitespace", "number-formats", "json"],
)
def test_equivalent_encodings_and_formats_load_the_same_experiment(content):
    Path("a.yaml").write_text(PLAIN_YAML)
    expected = load_plan("a.yaml").experiment
    Path("a.yaml").write_bytes(content)
    assert load_plan("a.yaml").experiment == expected
