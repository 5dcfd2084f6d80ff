"""Fits the step curve to measured steps, so that a few far too long or too short do not bend it."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import astuple
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike, NDArray

from vllm_tracing.daemon.causes.least_squares import Floats, fit_non_negative
from vllm_tracing.daemon.causes.step_curve import Fit, Observation, StepCurve

# A GPU takes a step's first few hundred tokens almost for free. Past each knee they cost more.
_KNEES = (64, 128, 256, 384, 512, 768, 1024, 2048, 4096, 6144)
_USUAL_KNEE = 256
# A mixture of experts loads more weights with each of the first tokens, until it has loaded all.
_PLATEAUS = (8, 32, 128)
# The largest CUDA graph is looked for among these, if the settings do not give it.
_GRAPH_SIZES = (128, 256, 512, 1024, 2048)
_USUAL_GRAPH_SIZE = 512
_SHORT_CONTEXT = 1024  # What so little costs would be noise, and then be multiplied by thousands.
# Where the steps cannot tell two terms apart, the one with the lower penalty is taken.
_LIKELY, _POSSIBLE, _UNLIKELY = 1e-5, 1e-4, 1e-3
# A GPU's matrix kernels work in tiles, whose padding takes a short prompt for free. Once enough
# steps are large, that is assumed unless it raises their error by more than this factor.
_TILE, _ENOUGH_FOR_TILES, _ERROR_WITH_TILES = 128, 32, 1.02
_ROUNDS, _NEIGHBOURS = 4, 4
# Errors below this count by their squares, so that the expected times add up to the real ones.
_LEAST_NOISE = 0.08


class _Term(NamedTuple):
    name: str  # A field of `StepCurve` or `Fit`, or "plateaus".
    values: Floats
    penalty: float
    threshold: int | None = None


def fit_steps(
    observations: Sequence[Observation], weights: ArrayLike = 1.0, graph_tokens: int | None = None
) -> Fit:
    table = np.array([seen.work + astuple(seen)[1:] for seen in observations], dtype=float).T
    fit, errors = _fit(table, weights, graph_tokens, tile=1)
    is_large = table[1] > 2 * _TILE
    if is_large.sum() < _ENOUGH_FOR_TILES:
        return fit
    tiled, tiled_errors = _fit(table, weights, graph_tokens, _TILE)
    is_tiled = tiled_errors[is_large].sum() < _ERROR_WITH_TILES * errors[is_large].sum()
    return tiled if is_tiled else fit


def _fit(
    table: Floats, weights: ArrayLike, graph_tokens: int | None, tile: int
) -> tuple[Fit, Floats]:
    """Minimises Huber's loss of the relative errors, so short steps count as much as long ones."""
    has_prefill, (seconds, lacks, holds, continues, disturbed) = table[4] > 0, table[-5:]
    importance = np.asarray(weights) * (1 - disturbed / 2)
    graph_sizes = (graph_tokens,) if graph_tokens else _GRAPH_SIZES
    terms = _curve_terms(table, graph_sizes, tile)
    if not has_prefill.all():
        terms.append(_Term("continued", continues, 10 * _UNLIKELY))
    of_curve = len(terms)
    for size in (0, *graph_sizes):
        moved = (holds > size) * 1.0 - (lacks > size)
        terms.append(_Term("launch", moved, _graph_penalty(size, graph_sizes), size))
    matrix = np.array([term.values for term in terms]).T
    penalties = [term.penalty for term in terms]

    # An error is relative to the longer of the measured and the expected time. Relative to the
    # measured alone, one step that was reported early would outweigh hundreds. The first guess
    # at the expected time is that of steps with about as many tokens.
    usual = _median_of_neighbours(seconds, np.lexsort((table[1], has_prefill)))
    scale = np.maximum(seconds, usual)
    trust, found = np.ones(len(seconds)), None
    for _ in range(_ROUNDS):
        factors = importance * np.sqrt(trust) / scale
        found = fit_non_negative(matrix * factors[:, None], seconds * factors, penalties, found)
        expected = matrix[:, :of_curve] @ found[:of_curve]
        residuals = seconds - matrix @ found
        scale = np.maximum(expected + np.maximum(residuals, 0), usual / 2)
        errors = abs(residuals) / scale
        noise = max(2 * _median(errors), _LEAST_NOISE)
        trust = noise / np.maximum(errors, noise)
    assert found is not None
    fit = _as_fit(terms, found.tolist(), tile, fewest=int(_padded(table[1], tile).min()))
    return fit, np.minimum(errors, noise)


def _padded(tokens: Floats, tile: int) -> Floats:
    return np.where(tokens > 2 * tile, tokens + -tokens % tile, tokens)


def _median(values: Floats) -> float:
    return float(np.sort(values)[(len(values) - 1) // 2])


def _median_of_neighbours(values: Floats, order: NDArray[np.intp]) -> Floats:
    padded = np.pad(values[order], _NEIGHBOURS, mode="symmetric")
    windows = sliding_window_view(padded, 2 * _NEIGHBOURS + 1)
    medians = np.empty(len(values))
    medians[order] = np.sort(windows)[:, _NEIGHBOURS]
    return medians


def _graph_penalty(size: int, sizes: Sequence[int]) -> float:
    return _POSSIBLE if len(sizes) == 1 or size in (0, _USUAL_GRAPH_SIZE) else 10 * _UNLIKELY


def _curve_terms(table: Floats, graph_sizes: Sequence[int], tile: int) -> list[_Term]:
    sequences, unpadded, attention, context, has_prefill = table[:5]
    tokens = _padded(unpadded, tile)
    terms = [
        _Term("constant", np.ones(len(tokens)), 0),
        _Term("per_sequence", sequences, _POSSIBLE),
        _Term("per_attention", attention, _POSSIBLE),
        _Term("per_context", context, _LIKELY / 10),
    ]
    # If every step so far held a prefill, its fixed costs cannot be told from those of decoding.
    # They then go to decoding, since too little blame is better than too much.
    if not has_prefill.all():
        terms.append(_Term("with_prefill", has_prefill, _UNLIKELY))
        if context.max() > _SHORT_CONTEXT:
            terms.append(_Term("per_context_with_prefill", context * has_prefill, _UNLIKELY))
    # Likewise, small steps that were never seen are taken to cost what the usual knee says.
    fewest, most = tokens.min(), tokens.max()
    lowest_knee = _USUAL_KNEE if fewest > _USUAL_KNEE else 0
    for knee in (0, *_KNEES):
        if lowest_knee <= knee < most:
            penalty = _LIKELY if knee in (0, _USUAL_KNEE) else _POSSIBLE
            terms.append(_Term("knees", np.maximum(tokens - knee, 0), penalty, knee))
    for size in sorted({*_PLATEAUS, *graph_sizes}):
        if fewest <= size < most:
            penalty = _graph_penalty(size, graph_sizes) if size in graph_sizes else _UNLIKELY
            # Below the smallest batch, this rise would be a guess at what a lone request takes.
            rise = np.minimum(tokens, size) - fewest
            terms.append(_Term("plateaus", rise, max(penalty, _UNLIKELY), size))
            if size in graph_sizes:
                terms.append(_Term("jumps", (unpadded > size) * 1.0, penalty, size))
    return terms


def _as_fit(terms: Sequence[_Term], coefficients: Sequence[float], tile: int, fewest: int) -> Fit:
    plain: dict[str, float] = {}
    past = {name: defaultdict[int, float](float) for name in ("knees", "jumps", "launch")}
    for (name, _, _, threshold), coefficient in zip(terms, coefficients, strict=True):
        if threshold is None:
            plain[name] = coefficient
        elif name == "plateaus":
            # min(n, k) - fewest = max(n - fewest, 0) - max(n - k, 0)
            past["knees"][fewest] += coefficient
            past["knees"][threshold] -= coefficient
        else:
            past[name][threshold] += coefficient
    plain["per_token"] = past["knees"].pop(0, 0.0)
    knees, jumps, launch = (
        tuple(sorted(pair for pair in amounts.items() if pair[1])) for amounts in past.values()
    )
    continued = plain.pop("continued", 0.0)
    return Fit(StepCurve(**plain, knees=knees, jumps=jumps, tile=tile), launch, continued)
