"""The supervised learners, against the theorems of Tuor et al. and against scikit-learn."""

import itertools
import warnings
from functools import cache

import numpy as np
import pytest
import torch
from sklearn import cluster, datasets, linear_model, neural_network, svm
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_limits

import squall
from learner_experiments import run_without_report
from squall.planning.loader import load_plan
from squall.planning.schema_negotiation import negotiate_locally
from squall_agent.learners.supervised.linear import LinearLearner
from squall_core.interfaces.learner import Shared
from squall_envs.dataset.samples import compute_response_milliseconds
from table_files import build_task_section, compute_inertia, split_dataset, train_on_table, write_table

MARGIN_LOSSES = {
    "svm": lambda margins: (1 - margins).relu(),
    "logistic": lambda margins: torch.nn.functional.softplus(-margins),
    "least-squares": lambda margins: (1 - margins) ** 2 / 2,
}
REFERENCE_CLASSIFIERS = {
    "svm": svm.LinearSVC(random_state=0),
    "logistic": linear_model.LogisticRegression(max_iter=2000),
    "least-squares": linear_model.RidgeClassifier(1e-3),
    "torch": neural_network.MLPClassifier(random_state=0),
}
OVER_THE_AIR_EXCHANGE = "{kind: rounds, uplink: over-the-air}"
EXCHANGES = ["rounds", "asynchronous", "push-sum", OVER_THE_AIR_EXCHANGE]


def write_shards(shard_sizes=(20, 60, 240)):
    """Write one CSV file of breast cancer samples per agent.

    Return the `task` section, and the pooled standardized features and labels in {-1, 1}.
    """
    features, labels = (array[: sum(shard_sizes)] for array in split_dataset("breast_cancer")[:2])
    bounds = itertools.pairwise(np.cumsum([0, *shard_sizes]))
    files = [write_table(f"{start}.csv", features[start:stop], labels[start:stop]) for start, stop in bounds]
    task = {"kind": "dataset", "file": files, "label": "label", "test": 0}
    signs = np.where(labels == "malignant", 1.0, -1.0)
    return task, torch.tensor(StandardScaler().fit_transform(features)), torch.tensor(signs)


def compute_centralized_gradient(kind, parameters, features, signs):
    """Return the gradient of the mean loss plus an L2 penalty of 0.01. The last of `parameters` is the bias."""
    parameters = torch.tensor(parameters, dtype=torch.float64, requires_grad=True)
    weights, bias = parameters[:-1], parameters[-1]
    loss = MARGIN_LOSSES[kind](signs * (features @ weights + bias)).mean() + 0.01 * weights.square().sum()
    loss.backward()
    return parameters.grad.numpy()


def get_parameters(run):
    return np.append(run.model["weights"][0], run.model["biases"][0])


def compute_test_accuracy(run, dataset):
    _, _, test_features, test_labels = split_dataset(dataset)
    return (run.predict(test_features) == test_labels).mean()


@pytest.mark.parametrize("kind", MARGIN_LOSSES)
def test_theorem_2_one_local_step_equals_centralized_gradient_descent_and_two_do_not(kind):
    task, features, signs = write_shards()
    experiment = {"task": task, "learner": {"kind": kind, "learning_rate": 0.05, "penalty": 0.01, "batch": "full"}}
    expected = np.zeros(31)
    for _ in range(20):
        expected -= 0.05 * compute_centralized_gradient(kind, expected, features, signs)
    one_step_run = train_on_table(experiment, "stop.rounds=20")
    two_step_run = train_on_table(experiment, "stop.rounds=10", "exchange.local_steps=2")
    np.testing.assert_allclose(get_parameters(one_step_run), expected, atol=1e-6)
    assert np.abs(get_parameters(two_step_run) - expected).max() > 1e-4


def test_corollary_1_mini_batches_proportional_to_shard_size_equal_centralized_sgd(monkeypatch):
    task, _, _ = write_shards((30, 60, 210))
    batches, sample_batch = [], LinearLearner._sample_batch

    def record_batch(learner):
        batches.append(sample_batch(learner))
        return batches[-1]

    monkeypatch.setattr(LinearLearner, "_sample_batch", record_batch)
    learner_keys = {"learning_rate": 0.05, "penalty": 0.01, "batch": 10}
    run = train_on_table({"task": task, "learner": learner_keys}, "stop.rounds=20")

    expected = np.zeros(31)
    for start in range(0, 60, 3):
        features, labels = map(np.concatenate, zip(*batches[start : start + 3], strict=True))
        signs = torch.tensor(2.0 * labels - 1)
        expected -= 0.05 * compute_centralized_gradient("logistic", expected, torch.tensor(features).double(), signs)
    assert sorted(len(features) for features, _ in batches[:3]) == [3, 6, 21]
    np.testing.assert_allclose(get_parameters(run), expected, atol=1e-6)


@pytest.mark.parametrize("shard_sizes", [(100,), (20, 60, 240)], ids=["theorem 1", "corollary 2"])
def test_mini_batch_gradients_are_unbiased(shard_sizes):
    task, features, signs = write_shards(shard_sizes)
    plan = negotiate_locally(load_plan({"task": task, "learner": {"learning_rate": 1, "penalty": 0.01, "batch": 8}}))
    learners = [plan.experiment.learner.build(plan.task, agent, 0) for agent in range(len(shard_sizes))]
    shared = Shared(np.random.default_rng(0).normal(0, 0.3, 31).astype(np.float32), 0.0, is_from_server=True)

    deltas = [[learner.improve(shared, []).change for _ in range(2000)] for learner in learners]

    gradients = -np.average(deltas, 0, shard_sizes)
    expected = compute_centralized_gradient("logistic", shared.values, features, signs)
    z_scores = (gradients.mean(0) - expected) / (gradients.std(0) / 2000**0.5)
    assert np.abs(z_scores).max() < 4
    assert gradients.std(0).min() > 0.01


@cache
def compute_reference_accuracy(kind, dataset):
    """Return the test accuracy of scikit-learn's equivalent of learner `kind`, trained on the pooled samples."""
    features, labels, test_features, test_labels = split_dataset(dataset)
    with warnings.catch_warnings(action="ignore"), threadpool_limits(1):
        pipeline = make_pipeline(StandardScaler(), REFERENCE_CLASSIFIERS[kind]).fit(features, labels)
        return pipeline.score(test_features, test_labels)


def build_cases(kinds):
    """Return all (kind, dataset, partition, exchange) cases. Only one case per kind, on non-IID digits, is not slow."""
    quick_cases = {(kind, "digits", "by-label", EXCHANGES[index % 3]) for index, kind in enumerate(kinds)}
    cases = itertools.product(kinds, ["digits", "breast_cancer"], ["iid", "by-label"], EXCHANGES)
    return [pytest.param(*case, marks=[] if case in quick_cases else pytest.mark.slow) for case in cases]


@pytest.mark.parametrize(("kind", "dataset", "partition", "exchange"), build_cases(REFERENCE_CLASSIFIERS))
def test_default_accuracy_is_within_2_points_of_scikit_learn(kind, dataset, partition, exchange):
    learner = {"kind": kind} | ({"predicts": "classes"} if kind == "least-squares" else {})
    task = build_task_section(dataset, partition=partition)
    run = train_on_table({"task": task, "learner": learner}, f"exchange={exchange}")
    accuracy, reference_accuracy = compute_test_accuracy(run, dataset), compute_reference_accuracy(kind, dataset)
    print(f"{100 * (accuracy - reference_accuracy):+.1f} points")
    assert accuracy > reference_accuracy - 0.02


@pytest.mark.parametrize(("kind", "dataset", "partition", "exchange"), build_cases(["k-means"]))
def test_k_means_inertia_is_within_5_percent_of_scikit_learn(kind, dataset, partition, exchange):
    features, labels = split_dataset(dataset)[:2]
    cluster_count = len(set(labels))
    task = build_task_section(dataset, partition=partition)
    run = train_on_table({"task": task, "learner": {"kind": kind, "clusters": cluster_count}}, f"exchange={exchange}")
    standardized = StandardScaler().fit_transform(features)
    with threadpool_limits(1):
        reference_inertia = cluster.KMeans(cluster_count, n_init=10, random_state=0).fit(standardized).inertia_
    ratio = compute_inertia(standardized, run.predict(features)) / reference_inertia
    print(f"inertia ratio {ratio:.3f}")
    assert ratio < 1.05


def test_k_means_recovers_separated_blobs_and_an_empty_cluster_keeps_its_center():
    features, labels = datasets.make_blobs(1500, 5, centers=12, cluster_std=0.5, random_state=0)
    path = write_table("blobs.csv", features, labels)
    task = {"kind": "dataset", "file": path, "label": "label", "scale": False, "test": 0}
    run = train_on_table({"task": task, "learner": {"kind": "k-means", "clusters": 12}}, "stop.rounds=120")
    assert run.summary["score"] * 1500 == pytest.approx(compute_inertia(features, labels), rel=0.02)

    learner = run.plan.experiment.learner.build(run.plan.task, 0, 0)
    parameters = run.checkpoints["server"]["shared"].copy()
    statistics = learner.layout.get_views(parameters)
    statistics["sums"][:, 3] = 1000 * statistics["shares"][:, 3, None]  # Move center 3 far from every sample.
    for _ in range(3):
        parameters += learner.improve(Shared(parameters, 0.0, is_from_server=True, is_synchronous=True), []).change
    np.testing.assert_allclose(learner.extract_model(parameters)["centres"][3], 1000, rtol=1e-3)


@pytest.mark.parametrize("exchange", ["rounds", "push-sum"])
def test_least_squares_regression_matches_scikit_learn(exchange):
    features, targets, test_features, _ = split_dataset("diabetes")
    run = train_on_table({"task": build_task_section("diabetes"), "learner": "least-squares"}, f"exchange={exchange}")
    reference = linear_model.LinearRegression().fit(features, targets)
    rms_difference = np.sqrt(np.square(run.predict(test_features) - reference.predict(test_features)).mean())
    assert rms_difference < (1e-4 if exchange == "rounds" else 0.03) * targets.std()
    assert run.summary["score"] == pytest.approx(reference.score(features, targets), abs=0.01)


@pytest.mark.parametrize("seed", range(3))
def test_mini_batch_least_squares_is_robust_to_outliers(seed):
    features = np.random.default_rng(seed).lognormal(0, [3, 1], (60_000, 2))
    np.savez("samples", x=features, y=(features / features.std(0)).sum(1))
    task = {"kind": "dataset", "file": "samples.npz", "label": "y", "test": 0}
    run = train_on_table({"agents": 2, "task": task, "learner": {"kind": "least-squares", "batch": 500}})
    assert run.summary["score"] > 0.9


def test_agent_learns_only_its_local_labels_without_an_exchange():
    run = train_on_table({"task": build_task_section("digits", partition="by-label"), "exchange": "none"})
    assert compute_test_accuracy(run, "digits") < 0.4


@pytest.mark.parametrize("exchange", ["rounds", OVER_THE_AIR_EXCHANGE])
def test_custom_module_loss_and_dataset_train_with_batch_norm(exchange):
    task = {"kind": "dataset", "source": "supervised_models:StripesDataset"}
    learner = {
        "kind": "torch",
        "model": "supervised_models:BatchNormModel",
        "loss": "supervised_models:compute_smoothed_loss",
        "batch": 16,
    }
    result = run_without_report({"task": task, "learner": learner, "stop": {"rounds": 40}}, f"exchange={exchange}")
    assert result.score > 0.95
    model = squall.load(result.folder)
    batch_norm = model.module().norm
    assert (batch_norm.num_batches_tracked.dtype, batch_norm.num_batches_tracked.item()) == (torch.int64, 40)
    assert batch_norm.running_mean.item() == pytest.approx(3 * (1 - 0.9**40), abs=0.05)
    assert model.predict(3 + np.float32([[[[1, 1, 1, 1], [-1, -1, -1, -1]] * 2]])).tolist() == [0]


def test_every_site_predicts_the_fastest_site_only_if_models_are_exchanged():
    loads = np.random.default_rng(0).random((200, 2))
    response_times = np.transpose([compute_response_milliseconds(site, loads) for site in range(6)])

    def measure_max_regret(*overrides):
        model = squall.load(run_without_report("sites", *overrides).folder)
        selected_sites = [model.predict(loads, agent=site).argmin(1) for site in range(6)]
        return max(np.mean(response_times[range(200), sites] - response_times.min(1)) for sites in selected_sites)

    assert measure_max_regret() < 0.1
    assert measure_max_regret("exchange.kind=none") > 5
