"""Frames, the listener and the spool, whatever becomes of the bytes on their way."""

import os
import socket

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from tests.unit.scenario import Script, World
from tests.unit.test_properties import check, scripts, seeded
from vllm_tracing.schema import records as r
from vllm_tracing.schema.endings import Ending
from vllm_tracing.transport import address, frames, launch, protocol, spool
from vllm_tracing.transport.listener import Listener
from vllm_tracing.transport.trackers import Tracker, snapshot_of


def framed(records):
    return frames.encode(records)[0] if records else b""


def decoded(data):
    return list(frames.Decoder(r.Record).decode(data))


@seeded
@given(scripts(), st.data())
def test_a_torn_frame_costs_only_itself(script, data):
    records = [record for _, record in script.notes]
    lines = [framed([record]) for record in records]
    torn = data.draw(st.sets(st.integers(0, len(lines) - 1)))
    for at in torn:
        kept = lines[at][: data.draw(st.integers(0, len(lines[at]) - 3))]
        lines[at] = kept + b"\x00" + data.draw(st.binary(max_size=8)) + b"\n"
    stream, received = b"".join(lines), []
    reassembler, decoder = frames.Reassembler(), frames.Decoder(r.Record)
    size = data.draw(st.integers(1, 500))
    for at in range(0, len(stream), size):
        received += decoder.decode(reassembler.whole_frames(stream[at : at + size]))
    assert framed(received) == framed([x for at, x in enumerate(records) if at not in torn])
    assert decoder.unreadable >= len(torn)


@settings(seeded, max_examples=50)
@given(scripts(), st.data())
def test_a_sender_cut_off_anywhere_leaves_nothing_in_the_listener(tmp_path_factory, script, data):
    path = str(tmp_path_factory.mktemp("s") / "s")
    listener = Listener(launch.listen_at(path), path)
    stream = protocol.greeting() + b"".join(framed([record]) for _, record in script.notes)
    with address.connect(path) as connection:
        connection.sendall(stream[: data.draw(st.integers(0, len(stream)))])
    received = []
    while b"" not in received:
        received += [data for _, data in listener.read(5)]
    assert not listener.peers
    listener.close()
    check(World().hear([("api", record) for record in decoded(b"".join(received))]), script.now)


def test_an_endless_frame_is_capped_and_the_next_is_read():
    reassembler, record = frames.Reassembler(), Script().notes[0][1]
    for _ in range(40):
        assert not reassembler.whole_frames(b"x" * (1 << 20))
    whole = reassembler.whole_frames(b"\n" + framed([record]))
    assert len(whole) <= frames.MAX_FRAME + (2 << 20)
    assert framed(decoded(whole)) == framed([record])


def test_a_record_that_cannot_be_encoded_loses_only_itself():
    good = r.Interval("gc", 1, 2)
    data, lost = frames.encode([good, replace(good, name=object()), good])
    assert (decoded(data), lost) == ([good, good], 1)


@pytest.mark.parametrize(
    "bad", [b'["Interval","gc","soon",2]', b'["Unheard",1]', b'["Interval"]', b"7", b'["\xff"]']
)
def test_a_record_that_cannot_be_decoded_loses_only_itself(bad):
    good, decoder = r.Interval("gc", 1, 2), frames.Decoder(r.Record)
    row = framed([good])[1:-2]
    assert list(decoder.decode(b"[%b,%b,%b]\n" % (row, bad, row))) == [good, good]
    assert decoder.unreadable == 1


def test_records_arrive_with_the_types_of_their_parts():
    start = r.CallStart("key", r.Parent("span", "a=1", True, False), 1)
    parts = {"usage": r.Usage(3), "stream": r.Stream(1, 2, 3)}
    parts["preprocess"] = [r.PreprocessPart("read", 1, 2)]
    end = r.CallEnd(start, 2, 200, Ending.ABORT, **parts)
    [arrived] = decoded(framed([end]))
    assert arrived == end and arrived.outcome is Ending.ABORT and arrived.start.parent.is_remote
    [later] = decoded(framed([replace(end, outcome=Ending("a_later_vllms_reason"))]))
    assert later.outcome.finish_reason == "a_later_vllms_reason"


def test_odd_values_of_a_caller_lose_no_record():
    sent = [
        r.Blocked(np.int64(1), 2, np.str_("text")),
        r.Blocked(1, 2**70, "half of a pair: \ud800"),
        r.Plan(1, 1, 1, 1, 1, 1, 1, np.float64(0.5), None, [], [], []),
        r.Plan(1, 1, 1, 1, 1, 1, 1, float("nan"), None, [], [], []),
    ]
    assert decoded(framed(sent)) == [
        r.Blocked(1, 2, "text"),
        r.Blocked(1, 2**70, "half of a pair: ?"),
        sent[2],
        replace(sent[3], kv_usage=None),
    ]


def test_a_pulse_alone_is_told_from_one_with_company():
    pulse = r.Pulse(1, True, None, None)
    assert frames.is_only_a_pulse(framed([pulse]))
    assert not frames.is_only_a_pulse(framed([pulse, r.StepDone(1, 1, 1)]))


def test_urgent_records_are_found_among_frames_and_keep_their_turn():
    hostile, urgent = r.Interval("\n![[1,1,'flush']]\n", 1, 2), r.Flush(7, 1.0)
    data = framed([hostile]) + framed([hostile, urgent]) + framed([hostile])
    assert list(frames.urgent_records(data)) == [urgent]
    assert decoded(data) == [hostile, hostile, urgent, hostile]


@pytest.mark.parametrize("line", [b"ready 12", b'[["status"]]', b"", b"vllm-tracing/1/2 \xff"])
def test_a_first_line_that_is_no_greeting_is_never_compatible(line):
    assert not protocol.parse_greeting(line).is_compatible
    assert protocol.parse_greeting(protocol.greeting()) == protocol.ours()


def open_files():
    return len(os.listdir("/proc/self/fd"))


@seeded
@given(st.lists(st.none() | st.binary(max_size=40), max_size=80))
def test_the_spool_keeps_order_across_memory_and_files(tmp_path_factory, actions):
    directory, before, waiting = tmp_path_factory.getbasetemp(), open_files(), []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(spool, "IN_MEMORY", 50)
        patch.setattr(spool, "_FILE_SIZE", 70)
        queue = spool.Spool(str(directory), limit=1000)
        for number, data in enumerate([*actions, *[None] * len(actions)]):
            if data is not None:
                queue.put(number, data)
                waiting.append((number, data))
            elif waiting:
                assert queue.take() == waiting.pop(0)
            assert queue.bytes == sum(len(data) for _, data in waiting)
    assert not queue and open_files() == before


def test_with_no_disk_the_spool_loses_nothing_and_is_full_sooner(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(spool, "IN_MEMORY", 100)
    queue = spool.Spool(str(tmp_path / "missing"), limit=10**6)
    for number in range(4):
        assert queue.fill < 1
        queue.put(number, b"x" * 100)
    assert queue.fill >= 1
    assert [queue.take() for _ in range(4)] == [(number, b"x" * 100) for number in range(4)]
    assert capsys.readouterr().err.count("Cannot spool records") == 1


def test_the_listener_leaves_a_successors_socket_alone(tmp_path_factory):
    path = str(tmp_path_factory.mktemp("s") / "s")
    listener = Listener(launch.listen_at(path), path)
    os.unlink(path)
    with launch.listen_at(path), socket.socket(socket.AF_UNIX) as client:
        listener.repair()
        listener.close()
        client.connect(path)


def test_a_snapshot_bears_a_table_that_changes_while_it_is_copied():
    class Busy(Tracker):
        open, arrivals = {"first": 1}, ["second", "third"]

        def rows(self):
            rows = iter(self.open.items())
            if self.arrivals:
                self.open[self.arrivals.pop(0)] = 0
            return rows

    snapshot = snapshot_of([Busy()])
    assert snapshot.complete and snapshot.rows == [("first", 1), ("second", 0), ("third", 0)]
