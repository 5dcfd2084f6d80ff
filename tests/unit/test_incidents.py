"""Starts, freezes and crashes from made-up records, on a clock that the test moves."""

import asyncio
import os
import subprocess
import threading
from types import SimpleNamespace
from unittest import mock

import pytest

from tests.support.incidents import named
from tests.unit.scenario import MS, START, Script, World
from vllm_tracing.daemon.engine_traces import EngineTraces
from vllm_tracing.daemon.export.otlp.instruments import Instruments
from vllm_tracing.daemon.incidents import kernel
from vllm_tracing.daemon.incidents.crashes import Crashes
from vllm_tracing.daemon.incidents.freezes import Freezes
from vllm_tracing.daemon.incidents.startups import Startups
from vllm_tracing.daemon.intake import Sender
from vllm_tracing.daemon.part import Hub, Part, Parts
from vllm_tracing.daemon.recorder import Recorder
from vllm_tracing.probe.hooks import liveness
from vllm_tracing.schema import names, settings
from vllm_tracing.schema import records as r
from vllm_tracing.transport import procfs
from vllm_tracing.transport.commands import Probe

SECOND = 1000 * MS


def process_of(source):
    sender = Sender(mock.Mock(pid=os.getpid()))
    sender.source = source
    return sender


class Stage(World):
    """The parts under test around a real join. What they export is kept in `exported`."""

    def __init__(self):
        super().__init__()
        self.script, self.exported, self.dumps = Script(), [], mock.Mock()
        self.processes = {side: process_of(source) for side, source in self.sources.items()}
        senders = {process.peer: process for process in self.processes.values()}
        self.intake = SimpleNamespace(clock=START, senders=senders, refusing=False)
        self.intake.workers_of = lambda core: {}
        exporter = mock.Mock(metrics=Instruments(enabled=True))
        self.export = exporter.export
        exporter.export.side_effect = lambda spans, **_: self.exported.extend(spans)
        self.parts, recorder = Parts(), Recorder(0)
        traces = EngineTraces(exporter, recorder)
        hub = Hub(self.intake, self.table, exporter, recorder, traces, self.parts)
        self.crashes, self.watch = Crashes(hub, self.dumps), Freezes(hub, self.dumps)
        self.parts += [Startups(hub), self.crashes, self.watch]

    def on_step(self, engine, step):
        self.parts.tell(Part.on_step, engine, step)

    def send(self):
        self.intake.clock = self.script.now
        for side, record in self.script.notes:
            process = self.processes[side]
            process.urgent[type(record)] = record
            self.parts.tell(Part.on_arrival, process, record)
            self.table.feed(process.source, record, self.script.now)
            self.parts.tell(Part.on_record, process, record)
        self.script.notes.clear()

    def pass_time(self, seconds, *, loop_stuck_since=None):
        """Both processes answer their probes meanwhile."""
        for _ in range(round(seconds * 4)):
            self.script.core(r.Pulse(self.script.now, False, None, None))
            self.script.api(r.Pulse(self.script.now, True, loop_stuck_since, None))
            self.send()
            self.intake.clock = self.script.now = self.script.now + SECOND // 4
            self.parts.tick(self.script.now)

    def begin_step(self, *args, **options):
        """Returns the records that would end it."""
        start, known = self.script.now, len(self.script.notes)
        self.script.step(*args, **options)
        rest = self.script.notes[known + 1 :]
        del self.script.notes[known + 1 :]
        self.script.now = start
        return rest

    def lose_core(self, *, behind=0):
        """The join comes to its end-of-file `behind` seconds after that has arrived."""
        self.send()
        core = self.processes["core"]
        del self.intake.senders[core.peer]
        self.parts.tell(Part.on_arrival, core, None)
        for seconds in range(behind):
            self.parts.tick(self.script.now + seconds * SECOND)
        for part in self.parts:
            part.on_sender_gone(core)
        self.table.source_gone(core.source, self.script.now)
        self.parts.is_ending = True
        while self.parts.tasks:
            self.parts.tick(self.script.now)
        self.parts.tell(Part.finish)

    @property
    def freezes(self):
        spans = named(self.exported, names.FREEZE_SPAN)
        return [(s.attributes["vllm.freeze.state"], (s.end_ns - s.start_ns) / 1e9) for s in spans]


@pytest.fixture
def stage():
    return Stage()


def test_a_step_that_hangs_is_reported_once_and_then_with_its_length(stage):
    request = stage.script.streaming(tokens=20)
    stage.begin_step([request])
    stage.pass_time(9.5)
    assert stage.freezes == []
    stage.pass_time(90.5)
    stage.script.core(r.StepDone(1, stage.script.steps, stage.script.now))
    stage.pass_time(1)
    assert stage.freezes == [("ongoing", 10), ("recovered", 100)]
    stage.dumps.save.assert_called_once_with("freeze")


def test_a_long_step_is_no_freeze_while_the_model_expects_it(stage):
    for tokens in (100, 400, 1000, 2000) * 3:
        request = stage.script.arrive(prompt=tokens)
        stage.script.step(prefill={request: tokens}, ms=10 + 2 * tokens)
        stage.script.step([request])
        stage.script.finish(request)
    stage.begin_step(prefill={stage.script.arrive(prompt=8000): 8000})
    stage.pass_time(25)
    assert stage.freezes == []
    stage.pass_time(120)
    assert [state for state, _ in stage.freezes] == ["ongoing"]


@pytest.mark.parametrize("why", ["idle", "paused", "waits for remote KV", "lost records"])
def test_an_engine_that_need_not_step_is_not_frozen(stage, why):
    script = stage.script
    request = script.streaming()
    if why == "idle":
        script.finish(request)
    elif why == "lost records":
        stage.begin_step([request])
        script.core(r.Health(dropped=3, guard_failures=0))
    else:
        reason = "paused" if why == "paused" else "remote_kv"
        script.core(r.Plan(1, script.steps + 1, script.now, 0, 0, 1, 0, None, reason, (), ()))
    stage.pass_time(60)
    assert stage.freezes == []


def test_a_step_that_is_reported_late_does_not_cut_a_freeze_short(stage):
    script = stage.script
    request = script.streaming()
    stage.begin_step([request])
    stopped_at = script.now
    stage.pass_time(20)
    script.core(r.StepDone(1, script.steps, stopped_at + MS))
    script.step([request], ms=0)
    stage.pass_time(1)
    assert stage.freezes == [("ongoing", 10), ("recovered", 20)]


def test_a_core_that_dies_frozen_ends_its_freeze(stage):
    stage.begin_step([stage.script.streaming()])
    stage.pass_time(30)
    stage.lose_core()
    assert stage.freezes == [("ongoing", 10), ("died", 30)]


def test_a_stuck_event_loop_is_a_freeze(stage):
    stage.script.api(r.ApiInfo("model", False))
    stage.pass_time(2)
    stage.pass_time(20, loop_stuck_since=stage.script.now)
    stage.pass_time(1)
    assert stage.freezes == [("ongoing", 10), ("recovered", 20)]
    assert len(named(stage.exported, names.FREEZE_SPAN, freeze_of="event_loop")) == 2


def test_a_stuck_event_loop_has_its_real_length_while_the_join_is_behind(stage):
    stage.script.api(r.ApiInfo("model", False))
    stage.pass_time(2)
    stage.pass_time(1, loop_stuck_since=(since := stage.script.now))
    for seconds in range(2, 21):
        stage.parts.tick(since + seconds * SECOND)
    (text,) = stage.watch.status()["freezes"]
    assert "has stood still for 20.0 s" in text


def test_a_frozen_step_does_not_grow_by_how_far_the_join_is_behind(stage):
    stage.begin_step([stage.script.streaming()])
    stage.pass_time(12)
    late = stage.script.now + 200 * SECOND
    with mock.patch.object(stage.watch.metrics, "set") as gauge:
        stage.parts.tick(late)
    assert max(call.args[2] for call in gauge.call_args_list) == 12
    # The join comes to a pause, which ends the freeze with no step.
    stage.script.core(r.Plan(1, 99, stage.script.now, 0, 0, 1, 0, None, "paused"))
    stage.script.core(r.Pulse(late, False, None, None))
    stage.send()
    stage.parts.tick(late + SECOND)
    assert stage.freezes == [("ongoing", 10), ("recovered", 12)]


def test_a_blocked_loop_is_seen_from_another_thread_with_its_stack():
    pulses, probe = [], liveness.LoopProbe()

    def block_while_probed():
        thread = threading.Thread(target=probe.answer, args=(Probe(stacks=True),))
        thread.start()
        thread.join()

    async def serve():
        with mock.patch.object(liveness, "loop_watch", mock.Mock(loop=asyncio.get_running_loop())):
            block_while_probed()
            block_while_probed()
            await asyncio.sleep(0)
            block_while_probed()

    with mock.patch.object(liveness.sender, "note", pulses.append):
        asyncio.run(serve())
    assert [pulse.loop_stuck_since for pulse in pulses] == [None, pulses[0].time, None]
    assert "\ntests/unit/test_incidents.py:" in pulses[1].stacks[0]
    assert " block_while_probed\n" in pulses[1].stacks[0]


def test_under_always_off_only_the_file_hears_of_the_engine(stage):
    try:
        settings.override({settings.SAMPLER.variable: "always_off"})
        stage.begin_step([stage.script.streaming()])
        stage.pass_time(12)
    finally:
        settings.override({})
    assert {span.name for span in stage.exported} == {names.STARTUP_SPAN, names.FREEZE_SPAN}
    assert all(call.kwargs["file_only"] for call in stage.export.call_args_list)


@pytest.mark.parametrize("announced", [r.Stopping(START, False), r.CoresEnding([os.getpid()])])
def test_a_core_that_is_stopped_on_purpose_has_not_crashed(stage, announced):
    stage.send()
    stage.script.streaming(tokens=30)
    stage.script.api(announced)
    stage.lose_core()
    assert not named(stage.exported, names.CRASH_SPAN)


def test_a_killed_core_is_described_as_it_last_reported(stage):
    script = stage.script
    decoding, newcomer, waiting = script.streaming(), script.arrive(), script.arrive()
    stage.begin_step([decoding], prefill={newcomer: 10})
    unreported = script.arrive()
    script.notes.pop()
    script.api(r.CoresEnding([], [(os.getpid(), -11)]))
    stage.lose_core()
    for request in (decoding, newcomer, waiting, unreported):
        script.api_ends(request, "engine_error", "EngineDeadError")
    stage.send()
    stage.wait()

    (crash,) = named(stage.exported, names.CRASH_SPAN)
    assert crash.attributes["vllm.crash.text"] == (
        f"Engine 0 died: process {os.getpid()} was killed by SIGSEGV. At its last report it was in "
        "step 4, with 2 requests (1 had just joined) and 10 prefill tokens; 1 more only waited."
    )
    marks = {}
    for summary, span in zip(stage.summaries, stage.named("llm_request"), strict=True):
        found = stage.crashes.mark(summary, [span])[0].attributes
        marks[found["gen_ai.request.id"]] = (
            found["vllm.crash.role"],
            found.get("vllm.crash.just_joined"),
        )
    assert marks == {
        decoding.name: ("in_step", False),
        newcomer.name: ("in_step", True),
        waiting.name: ("waiting", None),
        unreported.name: ("unknown", None),
    }


@pytest.mark.parametrize("behind", [0, 60])
@pytest.mark.parametrize("kills", [3, 4])
def test_a_kill_for_lack_of_memory_is_judged_when_it_happens(monkeypatch, behind, kills):
    monkeypatch.setattr(kernel, "out_of_memory_kills", lambda: 3)
    stage = Stage()
    stage.pass_time(20)
    monkeypatch.setattr(kernel, "out_of_memory_kills", lambda: kills)
    stage.lose_core(behind=behind)
    (crash,) = named(stage.exported, names.CRASH_SPAN)
    assert ("lack of memory" in crash.attributes["vllm.crash.text"]) == (kills == 4)


def test_a_core_killed_while_it_loads_is_one_failed_start(stage):
    script = stage.script
    script.notes.clear()
    script.core(r.Building(script.now, 0, "model", {"max_num_seqs": 8}))
    script.core(r.StartupStage("workers", script.now))
    script.core(r.StartupStage("load_model", script.now + MS))
    stage.pass_time(5)
    script.api(r.Failure(script.now, "RuntimeError", "", in_startup=True))
    stage.lose_core()
    root, *stages = stage.exported
    assert root.attributes["vllm.startup.failed_stage"] == "load_model"
    assert root.attributes["error.type"] == "process_died"
    assert [span.parent_id for span in stages] == [root.span_id, stages[0].span_id]


def test_an_introduction_that_overtakes_its_start_is_no_second_start(stage):
    script = stage.script
    ((_, introduction),) = script.notes
    script.core(r.Building(script.now, introduction.rank, "model", {"max_num_seqs": 8}))
    script.core(r.StartupStage("workers", script.now, script.now + MS))
    script.core(introduction)
    stage.pass_time(5)
    assert [span.name for span in stage.exported] == [names.STARTUP_SPAN, "vllm.startup.workers"]
    assert "vllm.startup.observed" not in stage.exported[0].attributes


def test_a_crash_just_before_the_end_is_reported_and_saved(stage):
    stage.begin_step([stage.script.streaming()])
    stage.lose_core()
    assert len(named(stage.exported, names.CRASH_SPAN)) == 1
    stage.dumps.save.assert_called_once_with("crash")


@pytest.mark.parametrize(
    ("groups", "file"),
    [("0::/pod\n", "pod/memory.events"), ("4:memory:/pod\n", "memory/memory.oom_control")],
)
def test_the_kernels_count_of_kills_is_found_in_both_kinds_of_control_group(tmp_path, groups, file):
    texts = {
        "proc/self/cgroup": groups,
        f"sys/fs/cgroup/{file}": "oom_kill_disable 0\noom_kill 3\n",
    }
    for name, text in texts.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    assert kernel.out_of_memory_kills(tmp_path) == 3


def test_only_a_child_with_vllms_title_is_a_worker():
    titles = ["VLLM::Worker_TP0", "python torch/_inductor/compile_worker", "python worker.py"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    children = [subprocess.Popen([title], executable="cat", **pipes) for title in titles]
    try:
        for child in children:  # Its command line is there once it runs.
            os.write(child.stdin.fileno(), b".")
            child.stdout.read(1)
        assert procfs.workers_of(os.getpid()) == [children[0].pid]
    finally:
        for child in children:
            child.communicate()
