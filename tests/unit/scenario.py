"""Writes the records of made-up requests, and reads back the spans that they become."""

import itertools

from msgspec.structs import replace

from vllm_tracing.daemon.export.spans.request_spans import spans_of
from vllm_tracing.daemon.journeys.source import Source
from vllm_tracing.daemon.journeys.summarizer import Summarizer
from vllm_tracing.daemon.journeys.table import JourneyTable
from vllm_tracing.schema import records as r
from vllm_tracing.schema.endings import Ending

MS = 1_000_000
ORIGIN = "0000aaaa"
START = 10**12


class World:
    """An export process's join, with an API process and a core as its sources."""

    def __init__(self, time_without_cpu=None, slo=None):
        self._summarizer = Summarizer(slo)
        self.journeys, self.summaries, self.steps = [], [], []
        self.table = JourneyTable(ORIGIN, self._complete, self.on_step)
        self.sources = {"api": Source(), "core": Source(time_without_cpu)}

    def on_step(self, engine, step):
        self.steps.append(step)

    def _complete(self, journey):
        self.journeys.append(journey)
        self.summaries.append(
            self._summarizer.add_verdict(self._summarizer.outline(journey, wall=0))
        )

    def hear(self, notes, now=START):
        for side, record in notes:
            self.table.feed(self.sources[side], record, now)
        return self

    def wait(self, seconds=60):
        self.table.tick(START + seconds * 1000 * MS)
        return self

    @property
    def spans(self):
        return [span for summary in self.summaries for span in spans_of(summary)]

    def named(self, name):
        return [span for span in self.spans if span.name == name]

    def one(self, name):
        (span,) = self.named(name)
        return span

    def request_of(self, request):
        span_id = request.join_key[r.REQUEST_SPAN_ID]
        return next(s for s in self.named("llm_request") if s.span_id == span_id)

    def core_of(self, request):
        return next(s for s in self.named("llm_core") if s.span_id == request.join_key[-16:])


class Request:
    def __init__(self, number, now, prompt, http, origin, decision):
        self.serial, self.name, self.prompt = number, f"request-{number}", prompt
        self.join_key = f"{origin}{decision}{number:032x}{number:016x}{number + 10**6:016x}"
        self.call = None
        if http:
            facts = "/v1/completions", "text_completion", "model", self.name, {"others": {"a": "b"}}
            self.call = r.CallStart(self.join_key[:-16], None, now - 2 * MS, *facts)
        names = "model", self.name, self.name
        sampling = 0, 1, prompt, 99, 1.0, 1.0, None, "text_completion"
        arrival = None if http else now - 2 * MS
        self.handoff = r.Handoff(self.join_key, None, arrival, now, *names, *sampling)
        self.scheduled = self.first_token = self.queued = None
        self.computed = self.tokens = self.preemptions = 0


class Script:
    """`notes` is a list of (side, record), in the order of time."""

    def __init__(self, **settings):
        self.notes = [("core", r.EngineInfo(1, 0, "model", settings))]
        self.now, self.steps, self._left_out = START, 0, set()
        self._numbers = itertools.count(1)

    def api(self, record):
        self.notes.append(("api", record))

    def core(self, record):
        self.notes.append(("core", record))

    def arrive(
        self, prompt=10, http=True, origin=ORIGIN, decision=r.SAMPLED, sibling_of=None, **handoff
    ):
        """`handoff` replaces fields of that record, such as `tenant`. It takes `priority` too."""
        http = http and sibling_of is None
        request = Request(next(self._numbers), self.now, prompt, http, origin, decision)
        if sibling_of is not None:
            request.join_key = sibling_of.join_key[:-16] + request.join_key[-16:]
            request.handoff = replace(sibling_of.handoff, join_key=request.join_key, choice=1)
        priority = handoff.pop("priority", None)
        request.handoff = replace(request.handoff, **handoff)
        if http:
            request.call = replace(
                request.call, tenant=request.handoff.tenant, parent=request.handoff.parent
            )
            self.api(request.call)
        self.api(request.handoff)
        facts = request.serial, request.join_key, self.steps, self.now, prompt, 9999, None
        request.queued = r.Queued(1, *facts, priority, request.handoff.tenant)
        self.core(request.queued)
        return request

    def step(self, decoding=(), prefill=None, ms=10, reason=None, left_out=()):
        """`prefill` maps a request to the tokens of its chunk."""
        self.steps += 1
        chunks, answered = [], list(decoding)
        for request, count in (prefill or {}).items():
            request.scheduled = request.scheduled or (self.steps, self.now)
            known = request.prompt + request.tokens
            chunks.append(r.Chunk(request.serial, request.computed, count, known))
            request.computed += count
            if request.computed == known:
                answered.append(request)
        batch, tokens = len(decoding) + len(chunks), len(decoding) + sum(c[2] for c in chunks)
        absent = {request.serial for request in left_out}
        back = [request.serial for request in decoding if request.serial in self._left_out]
        facts = tokens, batch, batch, 0, 0.5, reason, chunks, [*absent - self._left_out], back
        self._left_out = absent
        self.core(r.Plan(1, self.steps, self.now, *facts))
        self.now += round(ms * MS)
        self.core(r.StepDone(1, self.steps, self.now))
        for request in answered:
            request.tokens += 1
            request.computed = request.prompt + request.tokens - 1
            if request.first_token is None:
                request.first_token = (self.steps, self.now)
                self.core(r.FirstTokens(request.first_token, [(request.serial, 1)]))

    def preempt(self, request, cached=0):
        at = (self.steps + 1, self.now)
        self.core(r.Preempted(request.serial, at, request.computed, request.tokens))
        request.computed, request.preemptions = cached, request.preemptions + 1

    def core_ends(self, request, status="length"):
        known = request.scheduled, request.first_token, request.tokens, request.preemptions
        at = (self.steps, self.now)
        self.core(r.CoreEnd(request.queued, at, Ending(status), *known, (0, 0), None, None))

    def api_ends(self, request, ending="length", error=None):
        first = request.first_token and request.first_token[1]
        counts = request.prompt, request.tokens, 0 if first else None, None
        self.api(r.ApiEnd(request.handoff, self.now, Ending(ending), first, *counts, error, None))
        if request.call:
            self.api(r.CallEnd(request.call, self.now + MS, 200, None))

    def finish(self, *requests):
        for request in requests:
            self.core_ends(request)
            self.api_ends(request)

    def streaming(self, tokens=3, **options):
        request = self.arrive(**options)
        self.step(prefill={request: request.prompt})
        for _ in range(tokens - 1):
            self.step([request])
        return request

    def world(self, **options):
        return World(**options).hear(self.notes)
