"""Whisper on a real forward pass: one call makes several engine requests in turn."""

import io
import math
import struct
import time
import wave

import pytest

from tests.real_model.support import TIMEOUT, RealServer
from tests.support.traces import seconds

RATE = 16_000
MAX_TOKENS = 12


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    directory = tmp_path_factory.mktemp("whisper")
    with RealServer(directory, "--max-num-seqs=4", model="openai/whisper-tiny") as server:
        yield server
        assert server.warnings() == []


def tone(length):
    period = b"".join(struct.pack("<h", int(8000 * math.sin(n * math.tau / 40))) for n in range(40))
    with wave.open(data := io.BytesIO(), "wb") as audio:
        audio.setparams((1, 2, RATE, 0, "NONE", ""))
        audio.writeframes(period * (length * RATE // 40))
    return data.getvalue()


def transcribe(server, length, **fields):
    fields = {"model": server.model, "max_completion_tokens": MAX_TOKENS, **fields}
    start = '--part\r\nContent-Disposition: form-data; name="{}"{}\r\n\r\n'
    body = "".join(f"{start.format(name, '')}{value}\r\n" for name, value in fields.items())
    body += start.format("file", '; filename="tone.wav"')
    return server.post(
        "/v1/audio/transcriptions",
        body.encode() + tone(length) + b"\r\n--part--\r\n",
        headers={"content-type": "multipart/form-data; boundary=part"},
        timeout=TIMEOUT,
        wait=False,
    )


def check_against_vllms_own_clock(server, send):
    """vLLM's histogram sums the time of every engine request from its first step to its last."""
    before = server.counter("vllm:request_inference_time_seconds_sum")
    reply = send()
    assert reply.text is not None and reply.status == 200
    trace = server.trace(reply)
    computing = server.counter("vllm:request_inference_time_seconds_sum") - before
    stated = sum(trace.attributes.get(f"vllm.time.{phase}", 0) for phase in ("prefill", "decode"))
    print(f"\n{len(trace.cores)} in turn: the trace says {stated:.2f} s, vLLM {computing:.2f} s")
    assert stated == pytest.approx(computing, rel=0.1)
    assert trace.attributes["vllm.time.preprocess"] <= seconds(trace.request) - stated
    return trace


def test_the_language_probe_has_its_own_phases_and_lends_the_request_no_values(server):
    trace = check_against_vllms_own_clock(server, lambda: transcribe(server, 3))
    probe, real = trace.cores
    assert "lang_detect" in probe.attributes["vllm.request.id"]
    assert trace.attributes["gen_ai.request.max_tokens"] == MAX_TOKENS
    assert len(trace.attributes["gen_ai.response.finish_reasons"]) == 1
    first_token = trace.attributes["gen_ai.latency.time_to_first_token"]
    assert first_token > (real.start_ns - trace.request.start_ns) / 1e9
    assert trace.attributes["vllm.request.audios"] == 1


def test_each_piece_of_long_streamed_audio_is_in_its_phases(server):
    first_chunk = []

    def send():
        reply = transcribe(server, 70, language="en", stream="true")
        sent = time.monotonic()
        while not reply.next_event()["choices"][0]["delta"].get("content"):
            pass
        first_chunk.append(time.monotonic() - sent)
        return reply

    trace = check_against_vllms_own_clock(server, send)
    assert len(trace.cores) == 3
    stated = trace.attributes["gen_ai.response.time_to_first_chunk"]
    assert stated == pytest.approx(first_chunk[0], abs=0.25)
    assert trace.attributes.get("vllm.stream.held.by") != "buffering"
