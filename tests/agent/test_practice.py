"""Practice, the auxiliary task that trains the first two convolutions of the `a3c` network."""

import gymnasium
import numpy as np
import pytest

import squall
from commands import invoke_cli
from fake_workers import FakeWorkers
from learner_experiments import SMALL_PONG_EXPERIMENT, build_learner, limit_torch_threads, run_without_report
from simulation import simulate
from squall.planning.loader import load_plan
from squall_core.interfaces.learner import Shared

PRACTICE_OVERRIDE = "learner.practice={initial: 64, every: 4, steps: 16, batch: 16}"
PRACTICE_INDEX = 4
"""The Practice node's index follows those of the four workers."""
ENCODER_PARAMETER_COUNT = (8 * 4 * 8 * 8 + 8) + (8 * 8 * 4 * 4 + 8)
"""The weights and biases of the first two convolutions."""


@pytest.mark.parametrize("replay", [0, pytest.param(500, marks=pytest.mark.slow)])
@limit_torch_threads()
def test_training_reduces_the_auxiliary_loss(replay):
    overrides = [f"learner.practice={{learning_rate: 0.003, batch: 32, replay: {replay}}}", "learner.hidden=[64]"]
    plan = load_plan(SMALL_PONG_EXPERIMENT, overrides)
    learner = plan.experiment.learner.build_auxiliary_learner(plan.task, 0)
    learner.train_on_rollouts(16, None)
    initial_loss = learner.loss
    learner.train_on_rollouts(200, None)
    assert learner.loss < 0.8 * initial_loss


@limit_torch_threads()
def test_shared_transitions_exclude_episode_resets():
    task = {"kind": "gymnasium", "env": "squall/Pong-v0", "copies": 4, "kwargs": {"max_episode_steps": 2}}
    learner_keys = SMALL_PONG_EXPERIMENT["learner"] | {"kind": "a3c", "practice": "shared"}
    experiment = SMALL_PONG_EXPERIMENT | {"task": task, "learner": learner_keys}
    learner = build_learner(experiment, "exchange=asynchronous", "learner.horizon=6")

    payload = learner.improve(Shared(learner.initial(), 0.0), []).messages[0].payload

    record_dtype = [("observation", "u1", (4, 84, 84)), ("action", "f4", 3), ("next_frame", "u1", (84, 84))]
    records = np.frombuffer(payload, record_dtype)
    assert len(records) == 4 * 4
    for observation, action, next_frame in records.tolist():
        # Pixel column 9 contains the agent's paddle.
        paddle_y, next_paddle_y = (
            np.average(range(84), weights=frame[:, 9]) for frame in (observation[-1], next_frame)
        )
        assert (next_paddle_y - paddle_y) * 160 / 84 == pytest.approx(action @ [0, -16, 16], abs=0.5)


def list_changed_parameters(before, after):
    """Return the names of the network's parameters that differ between the flat vectors `before` and `after`."""
    network = build_learner(SMALL_PONG_EXPERIMENT)._network
    offsets = np.cumsum([parameter.numel() for parameter in network.parameters()])
    masks = np.split(before != after, offsets[:-1])
    return [name for (name, _), mask in zip(network.named_parameters(), masks, strict=True) if mask.any()]


def start_pretrained_server(*overrides):
    """Upload Practice's pretrained weights, and then one gradient twice from every worker.

    Return the FakeWorkers, and the slice of that gradient for the first two convolutions.
    """
    workers = FakeWorkers(SMALL_PONG_EXPERIMENT, PRACTICE_OVERRIDE, "exchange.precision=float32", *overrides)
    rng, initial_parameters = np.random.default_rng(0), workers.get_parameters()
    encoder_weights = rng.normal(size=ENCODER_PARAMETER_COUNT).astype(np.float32)
    assert set(workers.request_by_agent) == {PRACTICE_INDEX}
    workers.upload(PRACTICE_INDEX, encoder_weights)
    expected = np.concatenate((encoder_weights, initial_parameters[ENCODER_PARAMETER_COUNT:]))
    np.testing.assert_array_equal(workers.get_parameters(), expected)
    gradient = rng.normal(size=len(initial_parameters))
    for agent in [0, 1, 2, 3] * 2:
        workers.upload(agent, gradient)
    return workers, gradient[:ENCODER_PARAMETER_COUNT]


def test_update_changes_only_the_first_two_convolutions_despite_adam_momentum():
    workers, gradient = start_pretrained_server()
    before = workers.get_parameters()
    workers.upload(PRACTICE_INDEX, gradient)
    expected = ["trunk.1.weight", "trunk.1.bias", "trunk.3.weight", "trunk.3.bias"]
    assert list_changed_parameters(before, workers.get_parameters()) == expected


@pytest.mark.parametrize(("measure", "accepts_negated"), [("cosine", False), ("linear-unbiased", True)])
def test_gate_accepts_only_gradients_similar_to_the_worker_gradients(measure, accepts_negated):
    for transform, is_accepted in (
        (np.positive, True),
        (np.negative, accepts_negated),
        (np.random.default_rng(1).permutation, False),
        (np.zeros_like, False),
    ):
        workers, gradient = start_pretrained_server(f"learner.practice.gate={{measure: {measure}, least: 0.6}}")
        before = workers.get_parameters()
        workers.upload(PRACTICE_INDEX, transform(gradient))
        assert (workers.get_parameters() != before).any() == is_accepted
        metrics = workers.get_metrics()
        assert (metrics["practice_applied"], metrics["practice_gated"]) == (is_accepted, not is_accepted)


@pytest.mark.parametrize("exchange", ["asynchronous", "rounds"])
@pytest.mark.parametrize("sampling", ["global", "shared"])
def test_updates_are_applied_and_only_shared_sampling_sends_transitions(sampling, exchange):
    overrides = PRACTICE_OVERRIDE, f"learner.practice.sampling={sampling}", f"exchange.kind={exchange}"
    run = simulate(SMALL_PONG_EXPERIMENT, *overrides)
    summary = run.summary
    assert summary["server"]["practice_transfers"] == 1
    assert summary["server"]["practice_applied"] >= 3

    links = [link for link in summary["links"] if link["to"] == PRACTICE_INDEX and link["from"] != "server"]
    update_count, record_bytes = sum(summary["agents"]["rounds"]), 5 * 84 * 84 + 12
    expected_bytes = update_count * 16 * record_bytes if sampling == "shared" else 0
    assert sum(link["bytes"] for link in links) == sum(summary["agents"]["experience_bytes"]) == expected_bytes

    pairs = {(pair["layer"], pair["a"], pair["b"]) for pair in run.similarity[-1]["pairs"]}
    assert {("convolution 2", 0, "practice"), ("convolution 3", 0, 3), ("value 1", 1, 2)} < pairs
    assert ("convolution 3", 0, "practice") not in pairs


@pytest.mark.parametrize(("crash_time", "node"), [("0s", PRACTICE_INDEX), ("0.4s", PRACTICE_INDEX), ("0.4s", 1)])
def test_run_finishes_after_a_worker_or_the_practice_node_crashes(crash_time, node):
    faults = f"faults=[{{at: {crash_time}, crash: {node}}}]"
    summary = simulate(SMALL_PONG_EXPERIMENT, PRACTICE_OVERRIDE, faults, "stop.rounds=30").summary
    assert (summary["status"], summary["server"]["rounds"]) == ("finished", 30)
    assert summary["lost"] == [f"agent-{node}"]


def test_partition_that_omits_the_server_keeps_practice_connected_to_it():
    plan = load_plan("a3c", ["faults=[{partition: [[0]]}]"])
    assert set(plan.cut_windows) == {(0, -1), (-1, 0)}


@limit_torch_threads()
def test_run_is_reproducible_has_report_figures_and_evaluates_on_unseen_variants():
    result = squall.run(SMALL_PONG_EXPERIMENT, overrides=[PRACTICE_OVERRIDE])
    repeated = run_without_report(SMALL_PONG_EXPERIMENT, PRACTICE_OVERRIDE)
    assert (result.folder / "model.safetensors").read_bytes() == (repeated.folder / "model.safetensors").read_bytes()
    assert all(title in result.report.read_text() for title in ("task by task", "against Practice", "Staleness"))

    scores = squall.evaluate(result.folder, episodes=2, envs=["big-ball", "squall/PongTwoBalls-v0"]).scores
    assert list(scores) == ["squall/PongBigBall-v0", "squall/PongTwoBalls-v0"]
    assert scores["squall/PongTwoBalls-v0"].min() >= -25

    model, frames = squall.load(result.folder), gymnasium.make_vec("squall/PongHard-v0", 8).reset(seed=0)[0]
    np.testing.assert_array_equal(model.module()(model.encode(frames)).argmax(1), model.predict(frames))

    process = invoke_cli("eval", result.folder, "--env=huge-ball")
    assert process.returncode == 2
    assert "'huge-ball' is not a variant" in process.stderr


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("task.observation=state", "learner.practice: Practice trains convolutions"),
        ("exchange=push-sum", "exchange.kind: Practice needs a parameter server"),
        ("exchange.local_steps=2", "exchange: Practice needs a digital uplink, local_steps=1"),
        ("learner.practice.replay=10_000_000", "learner.practice.replay: 10,000,000 transitions need up to 525 GiB"),
    ],
)
def test_unsupported_settings_are_rejected(override, message):
    with pytest.raises(squall.BadInput, match=message):
        load_plan(SMALL_PONG_EXPERIMENT, [PRACTICE_OVERRIDE, override])
