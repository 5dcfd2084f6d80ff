"""What requests cost in money, from their device time, and what the idle GPUs did."""

import math
import re
from operator import attrgetter

import numpy as np
from msgspec import Struct

from vllm_tracing.analysis.model import Period, Server, Traces
from vllm_tracing.analysis.selection import Selection, able_to_label, labels_of
from vllm_tracing.analysis.table import Column, Groups, Table, groups_in
from vllm_tracing.schema.causes import HANDOVER

_NONE: tuple[Column, Column] = np.zeros(0, int), np.zeros(0)
# Three digits after a comma could be thousands. An unquoted $2.50 arrives as .50.
_PRICE = re.compile(r"[$€£¥]?\s*([0-9]{1,9}(?:\.[0-9]+|,[0-9]{1,2})?)\s*[$€£¥]?")
# Data parallelism is not among these: each of its ranks is an engine.
_SPLITS = ("tensor_parallel_size", "pipeline_parallel_size", "prefill_context_parallel_size")


class Bill(Struct):
    cost: float
    gpu_hours: float
    input_tokens: int
    output_tokens: int
    per_million_tokens: float | None
    per_million_output_tokens: float | None


class Costs(Struct):
    price: float
    gpus: int
    requests: Bill
    idle: float | None  # None if it cannot be told from time that no request accounts for.
    other: float  # Slow steps, and requests that were not chosen or had not ended.
    groups: Groups[Bill]  # The dearest first.
    notes: list[str]

    @property
    def total(self) -> float:
        return self.requests.cost + (self.idle or 0.0) + self.other


def parse_price(text: str) -> float:
    """Raises ValueError, with the right form."""
    match = _PRICE.fullmatch(text.strip())
    if not match or not (price := float(match[1].replace(",", "."))):
        raise ValueError(f"expected the price of a GPU-hour, such as 2.50 or 0.80, not {text!r}")
    return price


def _gpus_of_an_engine(server: Server) -> int:
    sizes = (server.settings.get(name) for name in _SPLITS)
    return math.prod(size for size in sizes if isinstance(size, int) and size > 0)


def _weights(table: Table, period: Period) -> Column:
    """A request at the edge of the period counts for the part of its time that lies inside."""
    starts, ends = table["start_ns"], table["end_ns"]
    inside = (np.minimum(ends, period[1]) - np.maximum(starts, period[0])).clip(min=0)
    shares: Column = inside / np.maximum(ends - starts, 1)
    shares *= np.nan_to_num(table["weight"], nan=1)
    return shares


def _gpu_seconds(table: Table, period: Period) -> dict[Server, tuple[Column, Column]]:
    """For each server, its rows and what each used there. A split request is on two."""
    whole, early = (np.nan_to_num(table[n]) for n in ("device_time", "prefill_device_time"))
    servers = np.concatenate([table["engine_server"], table["prefill_server"]])
    seconds = np.concatenate([whole - early, early]) * np.tile(_weights(table, period), 2)
    return {
        server: (places % table.size, seconds[places] * _gpus_of_an_engine(server))
        for server, places in groups_in(servers).items()
        if server
    }


def _stays(table: Table, server: Server) -> tuple[Column, Column]:
    """When each request was on it. A split one was for only a part of its time."""
    starts, ends = table["start_ns"], table["end_ns"]
    prefilled = starts + (1e9 * np.nan_to_num(table["prefill_time"])).astype(np.int64)
    handed = prefilled + (1e9 * table.ledger.get(HANDOVER, np.zeros(1))).astype(np.int64)
    is_prefill = table["prefill_server"] == server
    return np.where(is_prefill, starts, handed), np.where(is_prefill, prefilled, ends)


def _times_up(traces: Traces, server: Server) -> list[int]:
    """Times at which it ran, and from which on the files would hold its requests."""
    starts = [each for each in traces.events if each.server is server and not each.is_trouble]
    ready = min([event.end_ns for event in starts], default=0)
    # Every file repeats the server's start and one note, however long ago those were.
    notes = [note.end_ns for note in traces.coverage if note.server is server][1:]
    times = [time_ns for time_ns in notes if time_ns > ready]
    return [*times, ready] if ready and server.is_logged_from_the_start else times


def _capacity(
    traces: Traces, server: Server, own: Table, period: Period
) -> tuple[int, float, float]:
    """Its GPUs, and the GPU-seconds that it had and that it spent in steps."""
    timelines = [each for each in traces.timelines_of(server) if each.seconds]
    engines: set[int | None] = {each.engine for each in timelines}
    engines |= {event.span.engine for event in traces.events if event.server is server}
    indexes = own["engine"][own["engine_server"] == server]
    engines |= set(np.unique(indexes[~np.isnan(indexes)]).tolist())
    seconds = [second for timeline in timelines for second in timeline.seconds]
    ticks = np.array([second.start_ns for second in seconds], np.int64)
    at_work = _stays(own, server) if own.size else [ticks]
    times = np.concatenate([*at_work, np.array(_times_up(traces, server), np.int64)])
    if not times.size:
        return 0, 0.0, 0.0
    since, until = max(int(times.min()), period[0]), min(int(times.max()), period[1])
    length = traces.seconds_covered(server, (since, until))
    inside = (np.minimum(ticks + 10**9, until) - np.maximum(ticks, since)).clip(min=0) / 1e9
    # A split request's row names only the decode node's engine.
    least = int((own["prefill_server"] == server).any())
    each = _gpus_of_an_engine(server)
    gpus = each * max(len(engines - {None}), least) * (length > 0)
    return gpus, gpus * length, each * float(inside @ [s.busy for s in seconds])


def costs_of(asked: Selection, price: float, by: str | None, top: int) -> Costs | None:
    """None if no request has a device time. Idle time is that of whole servers."""
    everything, chosen = asked.everything, able_to_label(asked.chosen, by or "tenant")
    table, period = chosen.table, asked.meant
    is_known = ~np.isnan(table["device_time"])
    if not is_known.any():
        return None
    own, every = _gpu_seconds(table, period), _gpu_seconds(everything.table, period)
    used, weights = np.zeros(table.size), _weights(table, period) * is_known
    gpus, idle, busy, is_idle_known = 0, 0.0, 0.0, True
    for server in {*own, *map(attrgetter("server"), (*chosen.timelines, *chosen.coverage))}:
        rows, seconds = every.get(server, _NONE)
        served = everything.table.rows(rows)
        its_gpus, had, in_steps = _capacity(everything, server, served, period)
        # Without a timeline, the requests must account for all.
        if its_gpus and served.size and not in_steps:
            lacking = np.isnan(served["device_time"] * served["weight"])
            is_idle_known &= (lacking & (served["output_tokens"] > 0)).mean() < 0.01
        # Estimates, from a sample or at a period's edge, can add up to more than the GPUs had.
        claimed = float(seconds.sum())
        scale = had / claimed if claimed > had > 0 else 1.0
        rows, seconds = own.get(server, _NONE)
        np.add.at(used, rows, scale * seconds)
        in_steps = max(in_steps, scale * claimed)
        gpus, idle, busy = gpus + its_gpus, idle + max(had - in_steps, 0), busy + in_steps
    inputs, outputs = (
        np.nan_to_num(table[name]) * weights for name in ("input_tokens", "output_tokens")
    )
    as_prefill, as_decode = (table["split_role"] == role for role in ("prefill", "decode"))
    if as_prefill.any() and as_decode.any():  # Both halves report the prompt and the first token.
        inputs[as_decode], outputs[as_prefill] = 0, 0

    def bill(rows: Column | slice) -> Bill:
        hours = float(used[rows].sum()) / 3600
        read, written = round(inputs[rows].sum()), round(outputs[rows].sum())
        rates = (1e6 * hours * price / n if n else None for n in (read + written, written))
        return Bill(hours * price, hours, read, written, *rates)

    labels = labels_of(chosen, table, by or "tenant")
    notes = []
    if not all(_SPLITS[0] in server.settings for server in own):
        notes.append("An engine whose settings are not in the files counts as one GPU.")
    if (table["weight"] > 1).any():
        notes.append("These are estimates from the sampled traces, as the request log is missing.")
    if np.isnan(table["weight"]).any():
        notes.append("Only the sampled requests are billed, so take the shares and not the sums.")
    return Costs(
        price=price,
        gpus=gpus,
        requests=bill(slice(None)),
        idle=idle * price / 3600 if is_idle_known else None,
        other=max(busy - float(used.sum()), 0) * price / 3600,
        groups=Groups(labels, top, lambda rows: used[rows].sum(), bill),
        notes=notes,
    )
