"""Centered kernel alignment (CKA) against closed forms and published values."""

from itertools import permutations

import numpy as np
import pytest
from hypothesis import given, strategies as st
from scipy.stats import ortho_group

from squall_server.gradient_similarity.cka import MEASURES, CachedKernels, UndefinedSimilarityError


def compute_similarity(x, y, measure, bandwidth=1.0):
    return CachedKernels(x, bandwidth).compute_similarity(CachedKernels(y, bandwidth), measure)


@pytest.mark.parametrize(("measure", "expected"), [("linear", 0.64), ("linear-unbiased", 0.625806), ("rbf", 0.693234)])
def test_cka_matches_closed_form(measure, expected):
    x, y = np.array([[1.0, 2, 3, 4, 5]]).T, np.array([[1.0, 3, 2, 5, 4]]).T
    assert compute_similarity(x, y, measure) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(("measure", "expected"), [("linear", 0.55761), ("rbf", 0.65483), ("linear-unbiased", 0.51346)])
def test_cka_matches_the_values_of_kornblith_et_al(measure, expected):
    rng = np.random.RandomState(1337)
    x = rng.randn(100, 10)
    y = rng.randn(100, 10) + x
    assert compute_similarity(x, y, measure, bandwidth=0.5) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
def test_shuffled_baseline_is_the_mean_over_all_row_permutations(kernel):
    x, y = np.random.default_rng(0).normal(size=(2, 5, 3))

    def compute_permutation_mean(measure):
        return np.mean([compute_similarity(x, y[list(order)], measure) for order in permutations(range(5))])

    assert compute_similarity(x, y, f"{kernel}-shuffled") == pytest.approx(compute_permutation_mean(kernel))
    assert compute_permutation_mean(f"{kernel}-unbiased") == pytest.approx(0, abs=1e-9)


@given(st.integers(0, 999), st.floats(1e-6, 1e6))
def test_cka_is_invariant_to_rotation_scale_and_sign_and_cosine_depends_on_sign(seed, scale):
    x, y = np.random.default_rng(seed).normal(size=(2, 12, 6))
    transformed = -scale * y @ ortho_group.rvs(6, random_state=seed)
    for measure in set(MEASURES) - {"cosine"}:
        assert compute_similarity(x, transformed, measure) == pytest.approx(compute_similarity(x, y, measure), abs=1e-6)
    assert compute_similarity(x, -scale * x, "cosine") == pytest.approx(-1)


def test_only_biased_cka_is_high_for_independent_wide_matrices():
    x, y = np.random.default_rng(0).normal(size=(2, 32, 512))
    assert compute_similarity(x, y, "linear") == pytest.approx(0.94, abs=0.01)
    assert compute_similarity(x, y, "linear-shuffled") == pytest.approx(0.94, abs=0.01)
    assert abs(compute_similarity(x, y, "linear-unbiased")) < 0.1


@pytest.mark.parametrize(
    ("x", "measure", "reason"),
    [
        (np.zeros((6, 3)), "linear", "all zeros"),
        (np.zeros((6, 3)), "cosine", "all zeros"),
        (np.eye(3), "rbf-unbiased", "needs at least 4 rows"),
        (np.ones((1, 3)), "linear", "only one row"),
        (np.ones((6, 3)), "rbf", "median distance between rows is 0"),
    ],
)
def test_degenerate_matrix_raises_with_the_reason(x, measure, reason):
    with pytest.raises(UndefinedSimilarityError, match=reason):
        compute_similarity(x, np.random.default_rng(0).normal(size=x.shape), measure)
