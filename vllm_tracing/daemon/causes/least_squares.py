"""Non-negative least squares for a few dozen unknowns, by Lawson and Hanson's active-set method.

SciPy has this too, but importing it would more than double the export process's memory.
"""

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]
_NEGLIGIBLE = 1e-10


def fit_non_negative(
    terms: ArrayLike, targets: ArrayLike, penalties: ArrayLike = 0.0, start: Floats | None = None
) -> Floats:
    """The x >= 0 that brings `terms @ x` closest to `targets`. A `start` near it saves time.

    `penalties` is a small ridge for each column. Where the data cannot tell two columns apart, it
    gives the weight to the one with the lower value.
    """
    matrix = np.asarray(terms, dtype=float)
    gram = matrix.T @ matrix
    norms = np.sqrt(gram.diagonal())
    norms = np.where(norms > 0, norms, 1.0)
    gram /= np.outer(norms, norms)
    np.fill_diagonal(gram, 1 + np.maximum(np.asarray(penalties), _NEGLIGIBLE))
    moments = np.asarray(targets, dtype=float) @ matrix / norms
    solution = np.zeros(len(norms)) if start is None else start * norms
    free = solution > 0
    for _ in range(3 * len(norms)):
        solution = _descend(gram, moments, solution, free)
        free = solution > 0
        slopes = np.where(free, 0, moments - gram @ solution)
        if slopes.max() <= _NEGLIGIBLE:
            break
        free[slopes.argmax()] = True
    coefficients: Floats = solution / norms
    return coefficients


def _descend(gram: Floats, moments: Floats, solution: Floats, free: NDArray[np.bool_]) -> Floats:
    """The best solution in the free unknowns, less those that reach 0 on the way to it."""
    while True:
        trial = np.zeros(len(moments))
        trial[free] = np.linalg.solve(gram[free][:, free], moments[free])
        negative = np.flatnonzero(trial < 0)
        if not len(negative):
            return trial
        reaches = solution[negative] / (solution[negative] - trial[negative])
        solution = np.maximum(solution + reaches.min() * (trial - solution), 0)
        free[negative[reaches.argmin()]] = False
