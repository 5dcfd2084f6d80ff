"""A small continuous-batching loop that writes records, and keeps the truth beside them.

It stands in for an engine only to give the pure logic thousands of requests in a second. What
vLLM's own scheduler does is tested live.
"""

import random
from collections import Counter, deque

from tests.unit.scenario import MS, Script
from vllm_tracing.simulator.curves import NAMED, Member


class Busy:
    def __init__(self, curve="fitted", *, slots=256, budget=2048, noise=0.03, **settings):
        settings = {"max_num_seqs": slots, "max_num_batched_tokens": budget, **settings}
        self.script = Script(enable_chunked_prefill=True, **settings)
        self.curve = NAMED[curve] if isinstance(curve, str) else curve
        self.slots, self.budget, self.noise = slots, budget, noise
        self.random = random.Random(1)
        self.running, self.waiting = [], deque()
        self.extra_seconds, self.factor = 0.0, 1.0
        self.lost_to_prefill, self.device_time = Counter(), 0.0  # The truth.

    def arrive(self, prompt, answer, **options):
        request = self.script.arrive(prompt, **options)
        request.answer = answer
        self.waiting.append(request)
        return request

    def chat(self, seconds, rate, tenants=(None,)):
        """Lengths like those of production chat."""
        arrived, until = [], self.script.now + seconds * 1000 * MS
        due = self.script.now
        while self.script.now < until:
            while due <= self.script.now:
                prompt = min(int(self.random.lognormvariate(6.7, 0.8)) + 2, 8000)
                answer = min(int(self.random.lognormvariate(5.1, 0.7)) + 2, 1000)
                arrived.append(self.arrive(prompt, answer, tenant=self.random.choice(tenants)))
                due += self.random.expovariate(rate) * 1000 * MS
            if self.running or self.waiting:
                self.step()
            else:
                self.script.now = int(due) + 1
        return arrived

    def plan(self):
        """The next step's decoders, and the tokens of each of its prefills."""
        decoding = [request for request in self.running if request.tokens]
        budget, chunks = self.budget - len(decoding), {}
        prefilling = deque(request for request in self.running if not request.tokens)
        while budget > 0 and (prefilling or (self.waiting and len(self.running) < self.slots)):
            if not prefilling:
                self.running.append(self.waiting.popleft())
                prefilling.append(self.running[-1])
            request = prefilling.popleft()
            chunks[request] = min(request.prompt - request.computed, budget)
            budget -= chunks[request]
        return decoding, chunks

    def step(self, plan=None, seconds=None):
        """It takes its price, unless `seconds` are given."""
        decoding, chunks = plan or self.plan()
        reason = "max_num_seqs" if len(self.running) >= self.slots else "token_budget"
        decoders = [Member(request.computed, 1, False) for request in decoding]
        prefills = {r: Member(r.computed, tokens, True) for r, tokens in chunks.items()}
        price = self.curve.seconds([*decoders, *prefills.values()])
        if prefills:
            without = self.curve.seconds(decoders)
            for request in decoding:
                self.lost_to_prefill[request.name] += price - without
            for request, own in prefills.items():
                self.lost_to_prefill[request.name] += price - self.curve.seconds([*decoders, own])
        self.device_time += price
        seconds = seconds or price * self.factor * self.random.lognormvariate(0, self.noise)
        ms, self.extra_seconds = (seconds + self.extra_seconds) * 1000, 0.0
        self.script.step(decoding, chunks, ms=ms, reason=reason if self.waiting else None)
        done = [request for request in self.running if request.tokens >= request.answer]
        self.script.finish(*done)
        self.running = [request for request in self.running if request not in done]

    def drain(self):
        while self.running or self.waiting:
            self.step()

    def verdicts(self, **options):
        """Each request's attributes, by its id."""
        self.drain()
        self.world = self.script.world(**options).wait(10**6)
        spans = self.world.named("llm_request")
        return {span.attributes["gen_ai.request.id"]: Verdict(span.attributes) for span in spans}


class Verdict(dict):
    def time(self, cause):
        return self.get(f"vllm.cause.time.{cause}") or 0.0

    @property
    def culprit(self):
        return self.get("vllm.culprit.request_id") or self.get("vllm.culprit.tenant")

    @property
    def owes(self):
        return self["vllm.delayed_others.time"]
