"""The analog uplink against closed forms, with simulated agents, proxy and server."""

import numpy as np
import pytest
from hypothesis import given, strategies as st
from scipy import optimize, special

from simulation import simulate
from squall_core.wireless import over_the_air
from squall_server.uplinks.over_the_air import OverTheAirServer
from squall_services.proxy.over_the_air_channel import OverTheAirChannel

VECTOR_SIZE, NOISE_WATTS = 200_000, 1e-13
SCHEMES = [(form, budget) for form in ("orthogonal", "superposition") for budget in ("per-worker", "total")]


def simulate_uplink(air_settings, power_watts, round_count=1, size=VECTOR_SIZE):
    """Average the vectors of 5 agents. The server starts from agent 0's vector.

    The result also has the agents' first `deltas` [5, size], the server's total `model_delta` [size], and the mean
    channel `gains` [5].
    """
    exchange = {"kind": "rounds", "uplink": "over-the-air", "air": air_settings}
    experiment = {"agents": 5, "task": {"kind": "average", "size": size}, "exchange": exchange}
    run = simulate(experiment | {"network": {"radio": {"power": f"{power_watts}W"}}, "stop": {"rounds": round_count}})
    vectors = np.array([run.plan.task.vector(agent) for agent in range(5)], float)
    run.deltas, run.model_delta = vectors - vectors[0], run.checkpoints["server"]["shared"] - vectors[0]
    run.gains = np.array([agent["distance"] for agent in run.summary.get("air", {}).get("agents", [])]) ** -2.2
    return run


@pytest.mark.parametrize("estimation_error", [0, 0.2])
@pytest.mark.parametrize(("form", "budget"), SCHEMES)
def test_estimate_is_unbiased_with_the_predicted_variance(form, budget, estimation_error):
    threshold, power_watts = 0.008, 2e-4
    air_settings = {"form": form, "budget": budget, "threshold": threshold, "estimation_error": estimation_error}
    run = simulate_uplink(air_settings, power_watts)
    mean_delta = run.deltas.mean(0)
    error = run.model_delta - mean_delta
    assert error @ mean_delta / (mean_delta @ mean_delta) == pytest.approx(0, abs=0.012)
    assert error.mean() == pytest.approx(0, abs=0.012)

    estimated_gains = (1 - estimation_error) * run.gains
    cutoffs, mean_squares = threshold**2 / estimated_gains, (run.deltas**2).mean(1)
    inverse_gains = np.exp(2 * cutoffs) * special.exp1(cutoffs) / estimated_gains
    unscaled_powers = VECTOR_SIZE * mean_squares * inverse_gains
    fading_variance = (mean_squares * (np.expm1(cutoffs) + inverse_gains * estimation_error * run.gains / 2)).sum()
    noise_amplification = {
        ("orthogonal", "per-worker"): unscaled_powers.sum(),
        ("orthogonal", "total"): np.sqrt(unscaled_powers).sum() ** 2,
        ("superposition", "per-worker"): unscaled_powers.max(),
        ("superposition", "total"): unscaled_powers.sum(),
    }[form, budget]
    noise_variance = NOISE_WATTS * noise_amplification / power_watts
    assert noise_variance > 0.25 * fading_variance > 0, "neither variance term may be negligible"
    assert error.var() == pytest.approx((fading_variance + noise_variance) / 5**2, rel=0.03)

    (slot,) = run.slots
    assert slot["error"] == pytest.approx(np.sqrt((error**2).mean() / mean_squares.mean()), rel=1e-3)
    np.testing.assert_allclose(slot["agents"]["silenced"], 1 - np.exp(-cutoffs), atol=0.005)
    assert slot["channel_uses"] == VECTOR_SIZE * (5 if form == "orthogonal" else 1)


@pytest.mark.parametrize(("form", "budget"), SCHEMES)
def test_every_slot_uses_the_full_power_budget_and_no_more(form, budget):
    run = simulate_uplink({"form": form, "budget": budget, "threshold": 0}, 0.5, round_count=50, size=20)
    powers = np.array([slot["agents"]["power"] for slot in run.slots])
    used_watts = powers.sum(1) if budget == "total" else powers.max(1)
    assert len(used_watts) == 50
    assert (used_watts <= 0.5).all()
    assert (used_watts > 0.4999).all()


def test_silence_sets_the_truncated_fraction_at_every_distance():
    run = simulate_uplink({"silence": "30%"}, 1)
    np.testing.assert_allclose(run.slots[0]["agents"]["silenced"], 0.3, atol=0.005)


@pytest.mark.parametrize("air_settings", [{"threshold": 10}, {"silence": "100%"}], ids=["threshold", "silence"])
def test_round_is_empty_if_all_symbols_are_truncated(air_settings):
    run = simulate_uplink(air_settings, 1, size=100)
    assert not run.model_delta.any()
    assert run.rounds[0]["empty"]


def test_digital_airtime_matches_the_ergodic_capacity():
    run = simulate_uplink({}, 1e-3)
    snr = 1e-3 / VECTOR_SIZE * run.gains / NOISE_WATTS
    capacity = np.exp(1 / snr) * special.exp1(1 / snr) / np.log(2)
    expected_seconds = (32 * VECTOR_SIZE / capacity).sum() / 1e6
    assert run.summary["air"]["digital_airtime_seconds"] == pytest.approx(expected_seconds, rel=0.01)
    assert run.summary["air"]["airtime_seconds"] == VECTOR_SIZE / 1e6


@pytest.mark.parametrize(("form", "expected_seconds"), [("superposition", 1.0), ("orthogonal", 1.002)])
def test_per_agent_bandwidth_and_noise_apply_regardless_of_transmission_order(form, expected_seconds):
    weak_link = {"from": 1, "radio": {"bandwidth": "1kHz", "noise": "1e-7W"}}
    experiment = {"agents": 3, "task": {"kind": "average", "size": 1000}, "stop": {"rounds": 1}}
    experiment["exchange"] = {"kind": "rounds", "air": {"form": form, "threshold": 0}}
    (slot,) = simulate(experiment | {"network": {"links": [weak_link]}}).slots
    assert slot["airtime_seconds"] == pytest.approx(expected_seconds)
    assert slot["error"] > 0.1


@given(st.integers(0, 999))
def test_allocation_of_a_total_power_budget_minimizes_noise(seed):
    rng = np.random.default_rng(seed)
    powers, weights = rng.uniform(0.5, 5, 3), rng.dirichlet([5] * 3)
    scales = over_the_air.compute_scales(powers[:, None], weights, np.ones(3), [1], superposed=False, pooled=True)[:, 0]
    optimum = optimize.minimize(lambda logits: (weights**2 * powers / special.softmax(logits)).sum(), np.zeros(3))
    assert (weights**2 / scales**2).sum() == pytest.approx(optimum.fun, rel=1e-4)


def test_server_receives_only_the_sum_under_superposition(monkeypatch):
    payload_senders, on_message = [], OverTheAirServer.on_message

    def record_sender(server, now, message):
        if message.payload:
            payload_senders.append(message.sender)
        return on_message(server, now, message)

    monkeypatch.setattr(OverTheAirServer, "on_message", record_sender)
    simulate_uplink({}, 1, round_count=3, size=10)
    assert payload_senders == ["proxy"] * 3


def drop_signals(monkeypatch, slots):
    """Drop the analog signal of agent 3 in `slots`."""
    transmit = OverTheAirChannel.transmit

    def transmit_or_drop(channel, now, message):
        is_dropped = message.sender == "agent-3" and message.payload and message.body.grant.slot in slots
        return () if is_dropped else transmit(channel, now, message)

    monkeypatch.setattr(OverTheAirChannel, "transmit", transmit_or_drop)


def test_slot_with_a_missing_signal_is_repeated_by_all_agents(monkeypatch):
    drop_signals(monkeypatch, slots=[1])
    run = simulate_uplink({"threshold": 0}, 1e6, size=10)
    assert run.summary["server"]["repeated_slots"] == 1
    assert max(run.summary["agents"]["rounds"]) == 1
    np.testing.assert_allclose(run.model_delta, run.deltas.mean(0), atol=1e-4)


def test_run_fails_with_a_reason_when_slot_retries_are_exhausted(monkeypatch):
    drop_signals(monkeypatch, slots=range(2, 10))
    summary = simulate_uplink({}, 1, round_count=2, size=10).summary
    assert (summary["status"], summary["server"]["repeated_slots"]) == ("failed", 6)
    assert "round 2 was missing an analog signal in 7 consecutive slots" in summary["reason"]


def test_rounds_complete_with_30_percent_loss_on_the_control_channel():
    run = simulate("average", "exchange={kind: rounds, uplink: over-the-air, air: {threshold: 0}}", "stop.rounds=30")
    assert [line["updates"] for line in run.rounds] == [8] * 30
    assert run.summary["score"] < 0.01


def test_long_link_delay_causes_no_slot_retries():
    run = simulate("average", "exchange={kind: rounds, air: {threshold: 0}}", "network={delay: 11s}", "stop.rounds=3")
    assert (len(run.slots), run.summary["server"]["repeated_slots"]) == (3, 0)


def test_buffers_bypass_the_analog_channel():
    analog_model = simulate("ota", "stop={rounds: 2}", "network.radio.power=1e-15W").model
    digital_model = simulate("cartpole", "stop={rounds: 2}").model
    assert np.abs(analog_model["policy.0.weight"] - digital_model["policy.0.weight"]).max() > 1
    for name in ("mean", "scale", "reward_scale"):
        np.testing.assert_allclose(analog_model[name], digital_model[name], rtol=1e-6)
