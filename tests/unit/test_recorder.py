"""The recorder's bounds, and the dumps that it saves by itself."""

import gzip
import math
import random
import stat
import time
import tracemalloc
from unittest import mock

import pytest

from tests.faults.rig import spans_in
from vllm_tracing.daemon import dumps
from vllm_tracing.daemon.export.otlp.exporter import Exporter
from vllm_tracing.daemon.export.otlp.model import Event, Link, Span, Withheld
from vllm_tracing.daemon.part import Parts
from vllm_tracing.daemon.recorder import _BLOCK_SIZE, Recorder


def trace(number, *, age=0.0, **attributes):
    end = time.time_ns() - int(age * 1e9)
    attributes = {f"fact.{n}": number / (n + 1) for n in range(20)} | attributes
    ids = f"{number + 1:032x}", f"{number + 1:016x}", ""
    return [Span(*ids, "llm_request", end - 1000, end, attributes)] * 5


def numbers(traces):
    return [int(spans[0].span_id, 16) - 1 for spans in traces]


def test_it_keeps_the_newest_within_its_size():
    tracemalloc.start()
    try:
        recorder = Recorder(limit := 1 << 20)
        for number in range(6000):
            recorder.add(trace(number), span_id=str(number))
        used, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    held = numbers(recorder.traces())
    assert held == list(range(6000 - len(held), 6000)) and 1000 < len(held) < 6000
    # The block that is being filled, with its index, comes on top of the limit.
    assert limit / 2 < used < limit + 1.5 * _BLOCK_SIZE
    assert not recorder.can_export("0") and recorder.can_export(str(held[0]))


def test_spans_as_large_as_the_request_logs_stay_within_its_size():
    recorder, rng, held = Recorder(limit := 4 << 20), random.Random(0), []
    tracemalloc.start()
    try:
        for number in range(330):
            recorder.add(trace(number, column=rng.randbytes(50_000).hex())[:1])
            held.append(recorder.status()["traces"])
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 1.5 * limit and min(held[50:]) > 30


@pytest.mark.parametrize("later", [0, 200], ids=["in the open block", "in a sealed block"])
def test_a_trace_is_exported_once_and_without_content(later):
    recorder, spans = Recorder(1 << 20), trace(0, **{"gen_ai.input.messages": "secret"})
    recorder.add(spans[:1], span_id="culprit")
    recorder.add(trace(1), span_id="sent", exported=True)
    for number in range(later):
        recorder.add(trace(number + 2))
    assert recorder.was_exported("sent") and not recorder.can_export("sent")
    (taken,) = recorder.take_for_export("culprit")
    assert taken.span_id == spans[0].span_id and "secret" not in repr([*recorder.traces(), taken])
    assert recorder.was_exported("culprit") and not recorder.can_export("culprit")
    assert spans[0].attributes["gen_ai.input.messages"] == "secret"


@pytest.mark.parametrize("later", [0, 200], ids=["in the open block", "in a sealed block"])
@pytest.mark.parametrize(
    ("value", "expected"), [(1, 1), (10**30, str(10**30)), (["a\ud800"], ["a?"]), (-0.0, -0.0)]
)
def test_a_trace_comes_back_as_it_would_be_exported(later, value, expected):
    def spans(value):
        attributes = {"odd": value, "others": None, "yes": True, "nan": math.nan}
        link = Link("12" * 16, "34" * 8)
        parts = [Event("event", 1, attributes)], [link], 2, True, "a=b", True, True
        withheld = Withheld({"odd": None}, [link])
        return [Span("ab" * 16, "cd" * 8, "", "llm_request", 1, 2, attributes, *parts, withheld)]

    recorder = Recorder(1 << 20)
    recorder.add(spans(value))
    for number in range(later):
        recorder.add(trace(number))
    assert repr(next(recorder.traces())) == repr(spans(expected))


def test_a_dump_is_of_one_moment_and_of_the_period_asked_for():
    recorder = Recorder(1 << 20)
    for number in range(100):
        recorder.add(trace(number, age=1000 if number < 70 else 0))
    recorder.pin("settings", trace(500, age=5000))
    everything, latest = recorder.traces(), recorder.traces(last=500, newest_first=True)
    for number in range(100, 200):
        recorder.add(trace(number))
    assert numbers(everything) == [500, *range(100)]
    assert numbers(latest) == [500, *range(99, 69, -1)]


@pytest.fixture
def saver(tmp_path, monkeypatch):
    monkeypatch.setenv("OTEL_TRACES_EXPORTER", "none")
    monkeypatch.setenv("OTEL_METRICS_EXPORTER", "none")
    recorder = Recorder(1 << 20)
    for number in range(500):
        recorder.add(trace(number))
    hub = mock.Mock(exporter=Exporter(), recorder=recorder, parts=Parts())
    hub.intake.listener.path = str(tmp_path / "server.sock")
    return lambda: dumps.Dumps(hub)


def save(part, reason):
    part.save(reason)
    while part.parts.tasks:
        part.parts.tick(0)
        time.sleep(0.001)


def saved_numbers(path):
    spans = spans_in(gzip.decompress(path.read_bytes()).splitlines())
    return list(dict.fromkeys(int(span["spanId"], 16) - 1 for span in spans))


def test_saved_dumps_are_private_few_and_named_in_the_log(saver, tmp_path, capsys):
    part = saver()
    for reason in "aabcdefg":
        save(part, reason)
    files = sorted((tmp_path / "dumps").iterdir())
    assert [path.name.rpartition("-")[2][0] for path in files] == list("cdefg")
    assert stat.S_IMODE((tmp_path / "dumps").stat().st_mode) == 0o700
    assert {stat.S_IMODE(path.stat().st_mode) for path in files} == {0o600}
    assert saved_numbers(files[-1]) == list(range(499, -1, -1))
    log = capsys.readouterr().err
    assert str(files[-1]) in log and log.count("Saving the recorder") == 7


def test_a_saved_dump_that_is_too_large_keeps_the_newest(saver, tmp_path, monkeypatch):
    monkeypatch.setattr(dumps, "MAX_FILE_SIZE", 20_000)
    monkeypatch.setattr(dumps, "_SLICE", 0)
    (volume := tmp_path / "volume").mkdir(mode=0o755)
    monkeypatch.setenv("TRACE_VLLM_DUMP_DIR", str(volume))
    save(saver(), "freeze")
    (path,) = volume.glob("vllm-tracing-*/*")
    held = saved_numbers(path)
    assert path.stat().st_size < 22_000 and held == list(range(499, 499 - len(held), -1))


def test_a_loop_that_stands_still_is_not_taken_for_a_disk_that_does(saver, tmp_path, monkeypatch):
    part, now = saver(), [time.monotonic()]
    monkeypatch.setattr(dumps, "_SLICE", -1)
    monkeypatch.setattr(dumps, "time", mock.Mock(wraps=time, monotonic=lambda: now[0]))
    part.save("freeze")
    part.parts.tick(0)
    now[0] += 3600
    save(part, "freeze")
    (path,) = (tmp_path / "dumps").iterdir()
    assert saved_numbers(path) == list(range(499, -1, -1))


def test_a_place_that_cannot_be_written_costs_one_warning(saver, tmp_path, capsys):
    (tmp_path / "dumps").touch()
    save(saver(), "crash")
    assert capsys.readouterr().err.count("Cannot save the recorder") == 1
