"""What the demo sends: everyday requests, then four incidents, all to one small server.

Each request of an incident waits for a token of the one before, not for a timer. The incident is
then confirmed without the tracer, and staged again if a busy machine upset it.
"""

import re
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from vllm_tracing import simulator
from vllm_tracing.analysis.errors import Refused
from vllm_tracing.demo.client import DemoCall, fetch

STEP_MS = 10.0
TOKEN_US = 100.0
SLOTS = 4
MAX_MODEL_LEN = 6400
LONG_PROMPT = 6000
# 6,720 tokens: room for the long prompt beside a stream, but not for the two growing answers.
KV_BLOCKS = 420
SERVE_ARGS = [
    *("--max-num-seqs", str(SLOTS)),
    *("--max-model-len", str(MAX_MODEL_LEN)),
    *("--max-num-batched-tokens", "2048"),
    *("--num-gpu-blocks-override", str(KV_BLOCKS)),
    "--enable-prefix-caching",
    "--enable-prompt-tokens-details",
]
# The everyday requests meet this easily, and the wait for a slot and the freeze each miss a limit.
SLO = "ttft=1s,tpot=50ms"
ATTEMPTS = 3
# The tracer reports a freeze after 10 s.
FREEZE_SECONDS = 12

# Each is one token. Every long prompt repeats a different one, so that it misses the prefix cache.
_WORDS = "red blue green black white sun moon star rain snow wind fire tree leaf rock".split()


class DemoTraffic:
    def __init__(self, url: str) -> None:
        self.calls: list[DemoCall] = []
        self._url = url
        self._words = iter(_WORDS)
        self._suffix = ""

    def stage(self, scene: "Scene") -> bool:
        """Returns whether what the scene is about did happen."""
        for attempt in range(1, ATTEMPTS + 1):
            self._suffix = f"-try{attempt}" if attempt > 1 else ""
            if scene.play(self):
                return True
        return False

    def chat(self, name: str, question: str, max_tokens: int, **options: Any) -> DemoCall:
        messages = [{"role": "user", "content": question}]
        if system := options.pop("system", None):
            messages.insert(0, {"role": "system", "content": system})
        return self._send(name, messages=messages, max_tokens=max_tokens, **options)

    def complete(self, name: str, prompt_tokens: int, max_tokens: int, **options: Any) -> DemoCall:
        prompt = f" {next(self._words)}" * prompt_tokens
        return self._send(name, prompt=prompt, max_tokens=max_tokens, **options)

    def _send(self, name: str, **options: Any) -> DemoCall:
        self.calls.append(
            DemoCall(self._url, name + self._suffix, model=simulator.MODEL, **options)
        )
        return self.calls[-1]

    def shown_in(self, scene: "Scene") -> DemoCall:
        """The call that the scene is about, from its last attempt."""
        return [call for call in self.calls if call.name.startswith(scene.shows)][-1]

    def metrics(self) -> str:
        if (text := fetch(f"{self._url}/metrics")) is None:
            raise Refused("vLLM stopped answering.")
        return text

    def metric(self, name: str) -> float:
        values = re.findall(rf"^vllm:{name}(?:\{{.*\}})? (\S+)$", self.metrics(), re.MULTILINE)
        return sum(map(float, values))


def _plain(traffic: DemoTraffic) -> bool:
    return traffic.chat("plain-chat", "Count to ten.", 20, stream=True).end().status == 200


def _with_parent(traffic: DemoTraffic) -> bool:
    return traffic.chat("with-parent", "Count for me.", 20, has_parent=True).end().status == 200


def _cache_hit(traffic: DemoTraffic) -> bool:
    rules = "You are a patient teacher who counts aloud, slowly and clearly. " * 60
    traffic.chat("cache-miss", "Count the apples.", 20, system=rules).end()
    usage = traffic.chat("cache-hit", "Count the pears.", 20, system=rules).end().usage or {}
    return bool((usage.get("prompt_tokens_details") or {}).get("cached_tokens"))


def _stop_string(traffic: DemoTraffic) -> bool:
    return traffic.chat("stop-string", "Count to four.", 50, stop=["five"]).end().status == 200


def _four_choices(traffic: DemoTraffic) -> bool:
    call = traffic.chat("four-choices", "Count, four times over.", 12, n=4, temperature=0.8)
    return call.end().status == 200


def _hang_up(traffic: DemoTraffic) -> bool:
    call = traffic.chat("hang-up", "Count for ever.", 2000, stream=True, hang_up_after=15).end()
    # The next scene needs every slot, and vLLM takes a moment to notice.
    deadline = time.monotonic() + 5
    while traffic.metric("num_requests_running") and time.monotonic() < deadline:
        time.sleep(0.05)
    return call.hung_up


def _too_long(traffic: DemoTraffic) -> bool:
    return traffic.complete("too-long", MAX_MODEL_LEN + 100, 10).end().status == 400


def _stall(traffic: DemoTraffic) -> bool:
    victim = traffic.chat("stalled-stream", "Count steadily.", 150, stream=True).begin()
    culprit = traffic.complete("long-prompt", LONG_PROMPT, 4, tenant="documents").end()
    was_streaming = not victim.has_ended
    return victim.end().status == culprit.status == 200 and was_streaming


def _queue(traffic: DemoTraffic) -> bool:
    holders = [
        traffic.chat(f"slot-holder-{slot}", "Count on and on.", 160, stream=True, tenant="batch")
        for slot in range(1, SLOTS + 1)
    ]
    for holder in holders:
        holder.begin()
    queued = traffic.chat("queued", "Count, when you are free.", 20, stream=True)
    seen_waiting = False
    while not (seen_waiting or queued.has_begun):
        time.sleep(0.1)
        seen_waiting = traffic.metric("num_requests_waiting") > 0
    for call in (*holders, queued):
        call.end()
    return seen_waiting


def _preemption(traffic: DemoTraffic) -> bool:
    before = traffic.metric("num_preemptions_total")
    # Both prompts fit. As the answers grow the cache fills, and vLLM evicts the later request.
    first = traffic.complete("kv-hog", 3400, 400, stream=True, tenant="agents").begin()
    second = traffic.complete("preempted", 3000, 260, stream=True)
    first.end()
    second.end()
    return traffic.metric("num_preemptions_total") > before


def _freeze(traffic: DemoTraffic) -> bool:
    orders = {"sim_freeze_after": 10, "sim_freeze_seconds": FREEZE_SECONDS}
    call = traffic.chat("frozen-stream", "Count to thirty.", 30, stream=True, vllm_xargs=orders)
    return call.end().seconds > FREEZE_SECONDS


class Scene(NamedTuple):
    title: str
    play: Callable[[DemoTraffic], bool]
    shows: str  # The name of the call that it is about.
    # An everyday scene gets one line, with this fact of the trace. An incident is shown in full.
    fact: str | None = None


SCENES = (
    Scene("A plain chat", _plain, "plain-chat", fact="first token (TTFT)"),
    Scene("A caller sends traceparent", _with_parent, "with-parent", fact="trace"),
    Scene("Two chats share a system prompt", _cache_hit, "cache-hit", fact="tokens"),
    Scene("A stop string ends the answer", _stop_string, "stop-string", fact="finish"),
    Scene("One request asks for four choices", _four_choices, "four-choices", fact="tokens"),
    Scene("The client hangs up", _hang_up, "hang-up", fact="tokens"),
    Scene("The prompt is too long", _too_long, "too-long", fact="HTTP"),
    Scene(f"A {LONG_PROMPT:,}-token prompt stalls another client's stream", _stall, "stalled"),
    Scene(f"A batch job holds all {SLOTS} slots, and a chat must wait", _queue, "queued"),
    Scene("The KV cache fills up, and a request is preempted", _preemption, "preempted"),
    Scene(f"The device freezes for {FREEZE_SECONDS} s in the middle of a step", _freeze, "frozen"),
)
