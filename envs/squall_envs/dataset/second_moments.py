"""The second-moment matrix C of the features: the mean of x x^T over all samples x.

C determines the curvature of a linear model's loss. The linear learners use it to whiten the features and to select a
learning rate.
"""

import base64
import math
from typing import Any

import numpy as np

from squall_core.arrays import Floats
from squall_envs.dataset.raw_table import RawTable, normalize_column_name

MAX_CORRELATED_FEATURES = 1000
"""With more features, only the trace of C is computed."""
_MIN_CATEGORY_ROWS = 5


def compute_local_moments(table: RawTable, means: Floats) -> Floats:
    """Return one agent's C for its local features x = (1, numeric columns - `means`, one-hot categories).

    The off-diagonal entries of a category with fewer than _MIN_CATEGORY_ROWS rows would reveal those rows. They are
    set to 0, and the category's diagonal entry is inflated to compensate.
    """
    total: Any = 0
    for block in table.list_blocks():
        numbers = table.numbers[block]
        one_hots = [
            column.codes[block, None] == np.arange(len(column.categories)) for column in table.categorical.values()
        ]
        x = np.column_stack([np.ones(len(numbers)), np.nan_to_num(numbers - means, copy=False), *one_hots])
        total = total + x.T @ x
    row_counts = total.diagonal().copy()  # Only the entries after the numeric columns are counts.
    rare_indices = np.flatnonzero((row_counts < _MIN_CATEGORY_ROWS) & (np.arange(len(row_counts)) > len(means)))
    total[rare_indices] = total[:, rare_indices] = 0
    total[rare_indices, rare_indices] = 4 * len(table.categorical) * row_counts[rare_indices]
    return total / len(table)


def convert_to_shared_features(
    statistics: dict[str, Any], scaling: dict[str, tuple[float, float]], categories: dict[str, list[str]]
) -> Floats:
    """Return M C M^T, where C is the result of `compute_local_moments` in an agent's `statistics`.

    M maps the agent's local features to the features that all agents share, with 1 appended. Those are defined by
    `scaling`, the (center, divisor) of each numeric column, and by the `categories` of each categorical column.
    """
    scaling = {normalize_column_name(name): pair for name, pair in scaling.items()}
    shared_indices = {feature: index for index, feature in enumerate([*scaling, *_list_one_hot_features(categories)])}
    local_moments = decode_matrix(statistics["products"])
    transform = np.zeros((len(shared_indices) + 1, len(local_moments)))
    transform[-1, 0] = 1
    for local_index, (name, (count, mean, _)) in enumerate(statistics["numbers"].items(), 1):
        if count:
            center, divisor = scaling[key := normalize_column_name(name)]
            transform[shared_indices[key], [0, local_index]] = (mean - center) / divisor, 1 / divisor
    for local_index, feature in enumerate(_list_one_hot_features(statistics["words"]), 1 + len(statistics["numbers"])):
        transform[shared_indices[feature], local_index] = 1
    return transform @ local_moments @ transform.T


def get_variance_floor(has_classes: bool) -> float:
    """Return the term added to the eigenvalues of C, which limits how much whitening amplifies a direction.

    It is larger for classification, because directions with little variance rarely separate classes.
    """
    return 0.1 if has_classes else 1e-5


def compute_heterogeneity(agent_moments: Floats, pooled_moments: Floats, variance_floor: float) -> float:
    """Return the maximum of v^T C_i v / v^T (C + variance_floor I) v over directions v and agents i, or at least 1.

    `agent_moments` [N, d, d] holds the C_i, and `pooled_moments` [d, d] is C.
    """
    regularized = pooled_moments + np.diag(variance_floor + 1e-12 * pooled_moments.diagonal())
    whitening = np.linalg.inv(np.linalg.cholesky(regularized))
    return max(1.0, float(np.linalg.eigvalsh(whitening @ agent_moments @ whitening.T).max()))


def compute_whitening_matrix(moments: Floats, variance_floor: float) -> Floats:
    """Return (C + variance_floor I)^(-1/2), shape [d, d], where C is `moments`."""
    eigenvalues, eigenvectors = np.linalg.eigh(moments)
    return eigenvectors / np.sqrt(np.maximum(eigenvalues, 0) + variance_floor) @ eigenvectors.T


def encode_matrix(matrix: Floats) -> str:
    """Return the upper triangle of the symmetric `matrix` as base64-encoded float64, for JSON."""
    return base64.b64encode(matrix[np.triu_indices(len(matrix))].astype(np.float64).tobytes()).decode()


def decode_matrix(text: str) -> Floats:
    """Rebuild a symmetric matrix from the result of `encode_matrix`."""
    entries = np.frombuffer(base64.b64decode(text))
    matrix = np.zeros((math.isqrt(2 * len(entries)),) * 2)
    upper_indices = np.triu_indices(len(matrix))
    matrix[upper_indices] = matrix.T[upper_indices] = entries
    return matrix


def _list_one_hot_features(categories: dict[str, list[str]]) -> list[tuple[str, str]]:
    """Return the (normalized column name, category) of each one-hot feature, in feature order."""
    return [(normalize_column_name(name), value) for name, values in categories.items() for value in values]
