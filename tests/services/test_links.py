"""Each link model against its closed form, in virtual time."""

import numpy as np
import pytest
from scipy import stats

from fake_agents import send_through_simulated_proxy
from link_models import LINK_MODELS, compute_loss_statistics, measure_link_model
from simulation import simulate
from squall.planning.loader import load_plan
from squall_services.proxy.impairments import Route
from squall_services.proxy.link import Link


def build_link(**network):
    plan = load_plan({"agents": 2, "task": "average", "network": network})
    return Link(Route(plan.links[0, 1], (0, 1), seed=0))


@pytest.mark.parametrize("model", LINK_MODELS.values(), ids=LINK_MODELS)
def test_link_model_matches_closed_form(model):
    assert measure_link_model(model, send_through_simulated_proxy) == model.expected


@pytest.mark.parametrize(
    ("network", "loss_rate", "burst_length"),
    [
        ({"burst": {"enter": "1%", "leave": "25%"}}, 1 / 26, 4),
        ({"loss": "0.1%", "burst": {"enter": "1%", "leave": "25%", "bad_loss": "50%"}}, 0.020192, 1.556823),
    ],
    ids=["two-parameters", "four-parameters"],
)
def test_gilbert_elliott_loss_rate_and_burst_length_match_closed_form(network, loss_rate, burst_length):
    send_times, arrivals = send_through_simulated_proxy(network, 200_000, interval_seconds=0.001, size=10)
    assert compute_loss_statistics(send_times, arrivals) == pytest.approx((loss_rate, burst_length), rel=0.06)


def test_loss_is_binomial_and_delay_is_uniform():
    link = build_link(loss="25%", delay="10ms..30ms")
    delays = [arrives_at - now for now in range(20_000) for arrives_at in link.compute_arrival_times(now, 100)]
    assert stats.binomtest(len(delays), 20_000, 0.75).pvalue > 0.001
    assert stats.kstest(delays, stats.uniform(0.01, 0.02).cdf).pvalue > 0.001


@pytest.mark.parametrize(("meters", "watts", "size"), [(500, 0.02, 1000), (900, 0.02, 1000), (500, 0.001, 200)])
def test_outage_probability_matches_rayleigh_fading(meters, watts, size):
    link = build_link(radio={"distance": f"{meters}m", "power": f"{watts}W", "coherence": "1s"})
    lost_count = sum(not link.compute_arrival_times(now + 0.5, size) for now in range(20_000))
    mean_snr = watts / (8 * size / 2) * meters**-2.2 / 1e-13
    outage_probability = stats.rayleigh(scale=np.sqrt(0.5)).cdf(np.sqrt((2**2 - 1) / mean_snr))
    assert 0.02 < outage_probability < 0.9
    assert stats.binomtest(lost_count, 20_000, outage_probability).pvalue > 0.001


def test_fading_is_constant_within_a_coherence_time_and_independent_of_traffic():
    radio = {"distance": "900m", "power": "10mW", "coherence": "1s"}
    busy_link, sparse_link = build_link(radio=radio), build_link(radio=radio)
    busy_outcomes = [bool(busy_link.compute_arrival_times(index / 10 + 0.05, 1000)) for index in range(6000)]
    is_delivered = np.reshape(busy_outcomes, (600, 10))  # One row per coherence time.
    assert 0.2 < is_delivered.mean() < 0.8
    assert (is_delivered == is_delivered[:, :1]).all()
    sparse_outcomes = [bool(sparse_link.compute_arrival_times(now + 0.5, 1000)) for now in range(0, 600, 7)]
    assert sparse_outcomes == list(is_delivered[::7, 0])


@pytest.mark.parametrize("exchange", ["rounds", "asynchronous"])
def test_model_larger_than_the_queue_is_transferred_near_the_link_rate(exchange):
    run = simulate(
        "average", "agents=2", "task.size=250000", f"exchange={exchange}", "network={rate: 1Mbit/s}", "stop.rounds=10"
    )
    print(run.rounds[-1]["clock_seconds"])
    transfer_seconds = 10 * 2 * 8  # Each of 10 rounds sends 8 Mbit in both directions.
    assert transfer_seconds < run.rounds[-1]["clock_seconds"] < 1.5 * transfer_seconds
