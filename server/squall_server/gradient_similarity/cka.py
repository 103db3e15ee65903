"""Centered kernel alignment (CKA; Kornblith et al., 2019) and cosine similarity of two matrices with n rows each."""

from functools import cached_property

import numpy as np

from squall_core.arrays import Floats

_MIN_UNBIASED_ROWS = 4
MEASURES = ("linear", "rbf", "linear-unbiased", "rbf-unbiased", "linear-shuffled", "rbf-shuffled", "cosine")


class UndefinedSimilarityError(ArithmeticError):
    """The measure is undefined for these matrices. The message gives the reason."""


def compute_rbf_kernel(gram: Floats, bandwidth: float = 1.0) -> Floats:
    """Return K_ij = exp(-d_ij / (2 bandwidth^2 median(d))), [n, n].

    d_ij is the squared distance between rows i and j of X, computed from `gram` = X X^T.
    """
    squared_distances = np.maximum(gram.diagonal() + gram.diagonal()[:, None] - 2 * gram, 0)
    if not (median := np.median(squared_distances)):
        raise UndefinedSimilarityError("the median distance between rows is 0")
    return np.exp(-squared_distances / (2 * bandwidth**2 * median))


def center_kernel(kernel: Floats) -> Floats:
    """Return H K H for a symmetric `kernel` K [n, n], with the centering matrix H = I - 1/n."""
    means = kernel.mean(0)
    return kernel - means - means[:, None] + means.mean()


def center_kernel_unbiased(kernel: Floats) -> Floats:
    """Return the U-centered `kernel` [n, n] (Szekely and Rizzo, 2014).

    The inner product of two such matrices, divided by n (n - 3), is the unbiased estimate of HSIC.
    """
    if (n := len(kernel)) < _MIN_UNBIASED_ROWS:
        raise UndefinedSimilarityError(f"unbiased CKA needs at least {_MIN_UNBIASED_ROWS} rows; got {n}")
    off_diagonal_sums = kernel.sum(0) - kernel.diagonal()
    centered = (
        kernel
        - (off_diagonal_sums + off_diagonal_sums[:, None]) / (n - 2)
        + off_diagonal_sums.sum() / ((n - 1) * (n - 2))
    )
    np.fill_diagonal(centered, 0)
    return centered


class CachedKernels:
    """A matrix [n, d] with its centered kernels [n, n], which are computed on demand and reused across comparisons."""

    def __init__(self, matrix: Floats, rbf_bandwidth: float = 1.0) -> None:
        self._matrix, self._rbf_bandwidth = matrix, rbf_bandwidth
        self._kernels: dict[tuple[str, bool], Floats] = {}

    def compute_similarity(self, other: "CachedKernels", measure: str) -> float:
        """Return `measure`, one of MEASURES, between this matrix and `other`. May raise UndefinedSimilarityError.

        For kernels K and L, CKA = <HKH, HLH> / (|HKH| |HLH|). A "-shuffled" measure is the exact mean of CKA over all
        row permutations of one matrix, tr(HKH) tr(HLH) / ((n - 1) |HKH| |HLH|): the baseline for unrelated matrices.
        """
        if not (self._norm and other._norm):
            raise UndefinedSimilarityError("a gradient is all zeros")
        if measure == "cosine":
            return float(np.vdot(self._matrix, other._matrix)) / (self._norm * other._norm)
        kernel_name, _, variant = measure.partition("-")
        left, right = (operand._get_normalized_kernel(kernel_name, variant == "unbiased") for operand in (self, other))
        if variant == "shuffled":
            return float(left.trace() * right.trace() / (len(left) - 1))
        return float(np.vdot(left, right))

    @cached_property
    def _norm(self) -> float:
        return float(np.linalg.norm(self._matrix))

    @cached_property
    def _gram(self) -> Floats:
        centered = (self._matrix - self._matrix.mean(0)) / self._norm
        return (centered @ centered.T).astype(np.float64)

    def _get_normalized_kernel(self, name: str, is_unbiased: bool) -> Floats:
        """Return the centered "linear" or "rbf" kernel, scaled to a Frobenius norm of 1."""
        if (name, is_unbiased) not in self._kernels:
            kernel = compute_rbf_kernel(self._gram, self._rbf_bandwidth) if name == "rbf" else self._gram
            kernel = center_kernel_unbiased(kernel) if is_unbiased else center_kernel(kernel)
            if (norm := np.linalg.norm(kernel)) < 1e-9:
                raise UndefinedSimilarityError(
                    "the centered kernel is nearly 0" if len(kernel) > 1 else "the matrix has only one row"
                )
            self._kernels[name, is_unbiased] = kernel / norm
        return self._kernels[name, is_unbiased]
