"""Non-negative least squares for a dozen unknowns, by Lawson and Hanson's active-set method.

SciPy has this too, but importing it would more than double the export process's memory.
"""

from collections.abc import Sequence
from math import sqrt
from operator import mul

_NEGLIGIBLE = 1e-10


def fit_non_negative(
    columns: Sequence[Sequence[float]], targets: Sequence[float], reluctance: Sequence[float]
) -> list[float]:
    """The coefficients, none below 0, that bring the sum of the columns closest to `targets`.

    `reluctance` is a small ridge penalty for each column. Where the data cannot tell two columns
    apart, it gives the weight to the one with the lower value.
    """
    norms = [sqrt(sum(map(mul, column, column))) for column in columns]
    usable = [index for index, norm in enumerate(norms) if norm > 0]
    size = len(usable)
    gram = [[0.0] * size for _ in usable]
    for row, a in enumerate(usable):
        gram[row][row] = 1 + max(reluctance[a], _NEGLIGIBLE)
        for column, b in enumerate(usable[:row]):
            product = sum(map(mul, columns[a], columns[b])) / (norms[a] * norms[b])
            gram[row][column] = gram[column][row] = product
    moments = [sum(map(mul, columns[index], targets)) / norms[index] for index in usable]
    coefficients = [0.0] * len(columns)
    for index, value in zip(usable, _solve_non_negative(gram, moments), strict=True):
        coefficients[index] = value / norms[index]
    return coefficients


def _solve_non_negative(gram: list[list[float]], moments: list[float]) -> list[float]:
    size = len(moments)
    solution = [0.0] * size
    free: list[int] = []
    for _ in range(3 * size):
        slopes = {
            index: moments[index] - sum(map(mul, gram[index], solution))
            for index in range(size)
            if index not in free
        }
        steepest = max(slopes, key=slopes.__getitem__, default=None)
        if steepest is None or slopes[steepest] <= _NEGLIGIBLE:
            break
        free.append(steepest)
        while free:
            trial = _solve([[*(gram[a][b] for b in free), moments[a]] for a in free])
            # Move towards the trial solution until the first coefficient reaches 0.
            limits = [
                solution[index] / (solution[index] - value)
                for index, value in zip(free, trial, strict=True)
                if value < 0
            ]
            reach = min(limits, default=1.0)
            for index, value in zip(free, trial, strict=True):
                solution[index] += reach * (value - solution[index])
            if not limits:
                break
            free = [index for index in free if solution[index] > _NEGLIGIBLE]
            solution = [value if index in free else 0.0 for index, value in enumerate(solution)]
    return solution


def _solve(rows: list[list[float]]) -> list[float]:
    """Gauss-Jordan elimination. The matrix is positive definite, so it needs no pivoting."""
    for index in range(len(rows)):
        pivot = rows[index] = [value / rows[index][index] for value in rows[index]]
        for other, row in enumerate(rows):
            if other != index and (factor := row[index]):
                rows[other] = [a - factor * b for a, b in zip(row, pivot, strict=True)]
    return [row[-1] for row in rows]
