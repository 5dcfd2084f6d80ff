"""Runs every scenario healthy, then once for each fault of each hook and field that it reaches.

Writes a JSON line for each run to runs.jsonl. It has the times and trace ids that find its spans.
"""

import contextlib
import gc
import io
import json
import logging
import sys
import time
import traceback

import vllm_tracing
from tests.drift import hook_faults, offline, online
from tests.drift.lens import FIELD_FAULTS, install, lens
from tests.drift.stage import Run
from tests.journeys.scripts.common import held_state
from tests.support.report import report
from tests.support.waiting import eventually
from vllm_tracing import guard, simulator

_CORE = ("Request.", "Scheduler", "KVCacheManager.")
# Each takes the hooks and fields that no scenario before it has reached, and those that it names.
SCENARIOS = {
    offline.everyday: (),
    offline.full_cache: _CORE,
    offline.features: (*_CORE, "RequestState.lora_name"),
    online.direct: ("OutputProcessor.request_states", "OutputProcessor.process_outputs"),
    online.http: ("RequestState.parent_req", "RequestState.request_index", "OutputProcessor."),
    online.batch: (),
    offline.long_prefix: (),
    offline.paused: ("Scheduler._pause_state",),
    offline.start: ("ModelConfig.served_model_name",),
    offline.crash: ("Scheduler.shutdown", "LLMEngine.step"),
    offline.grammar: ("Request.status", "Request.structured_output_request"),
    offline.embedding: ("EngineCoreRequest.pooling", "EngineCoreOutput.pooling", "SchedulerConfig"),
    offline.chat: (),
    online.engine_death: (),
    online.shutdown: ("AsyncLLM.shutdown", "AsyncLLM.errored"),
}


class Runner:
    def __init__(self, out):
        self._out, self._count, self._warnings = out, 0, []
        self.asked, self.reached = set(), set()
        handler = logging.Handler(logging.WARNING)
        handler.emit = lambda record: self._warnings.append(record.getMessage())
        guard.log.addHandler(handler)

    def run(self, scenario, *, fields=None, hook=None, fault=None, keep=True):
        from vllm_tracing.transport.sender import sender

        self._count += 1
        self._warnings.clear()
        guard._last_logged.clear()
        guard._held_back.clear()
        subject = hook_faults.label(hook) if hook else " + ".join(fields or ())
        # The pause lets the true wait reason outweigh the moments between steps.
        run = Run(self._count, pause=0 if subject else 0.02)
        start, info = time.time_ns(), None
        with hook_faults.installed(hook, fault) as called:
            lens.reset(fields or {})
            try:
                if scenario:
                    scenario(run)
            except Exception:
                run.responses["raised"] = traceback.format_exc()
            left = sum(tracker.entries() for tracker in sender.trackers)
            asked, found, bitten = lens.asked, lens.found, lens.bitten
            lens.reset({})
            warnings = [line for line in self._warnings if line != simulator.NOTICE]
            if fault in hook_faults.AT_ATTACH:
                info = _info()
        end = time.time_ns()
        if scenario in (online.engine_death, online.shutdown):
            vllm_tracing.flush()  # Or the next engine's stop would seem to explain this end.
        self.asked |= asked
        row = {
            "scenario": scenario and scenario.__name__,
            "subject": subject,
            "fault": fault,
            "needed": hook and hook.needed,
            "bitten": bool(hook) or bitten == set(fields or ()),
            "time": (start, end),
            "keep": keep,
            "names": run.names,
            "responses": run.responses,
            "warnings": warnings,
            "left": left,
            "info": info,
        }
        print(json.dumps(row), file=self._out, flush=True)
        return found, called

    def try_scenario(self, scenario, also):
        from vllm_tracing.probe.hooks import HOOKS

        def wanted(subject):
            first = subject not in self.reached or subject.rpartition(":")[2].startswith(also)
            if first and subject.endswith(tuple(sys.argv[1:]) or ""):
                self.reached.add(subject)
                return True

        self.run(scenario, keep=False)  # It builds what the later runs share.
        fields, called = self.run(scenario)
        for field in filter(wanted, sorted(fields)):
            for fault in FIELD_FAULTS:
                found, _ = self.run(scenario, fields={field: fault}, fault=fault)
                # A fallback is read only when the field before it is gone.
                for spare in sorted(found - fields - self.reached) if fault == "removed" else ():
                    self.reached.add(spare)
                    for second in FIELD_FAULTS:
                        self.run(scenario, fields={field: fault, spare: second}, fault=second)
        for hook in HOOKS:
            if hook_faults.label(hook) in called and wanted(hook_faults.label(hook)):
                for fault in hook_faults.faults_of(hook, HOOKS):
                    self.run(scenario, hook=hook, fault=fault)

    def try_other_hooks(self):
        """Those that only a deployment calls: they can still fail to attach."""
        from vllm_tracing.probe.hooks import HOOKS

        for hook in HOOKS:
            if hook_faults.label(hook) not in self.reached and hook.survey().attaches:
                for fault in set(hook_faults.faults_of(hook, HOOKS)) & {*hook_faults.AT_ATTACH}:
                    self.run(None, hook=hook, fault=fault)


def _info():
    """The problems that `--info` finds in its section on hooks."""
    from vllm_tracing.cli import info

    with contextlib.redirect_stdout(io.StringIO()):
        found = info._Findings([])
        info._hooks(found)
    return found.problems


def main():
    # Each engine's start and end would collect all of torch's objects, for seconds.
    gc.disable()
    gc.collect = lambda *_: 0
    install()
    vllm_tracing.patch()
    from tests.drift import passing_through

    with open("runs.jsonl", "w") as out, online.closing:
        runner = Runner(out)
        for scenario, also in SCENARIOS.items():
            runner.try_scenario(scenario, also)
        runner.try_other_hooks()
        vllm_tracing.patch()
        with contextlib.suppress(AssertionError):
            eventually(lambda: held_state() == (0, {0}), "state to go", 15, 0.5)
        journeys, entries = held_state()
        report(asked=sorted(runner.asked), left=[journeys, *entries])
        vllm_tracing.flush(30)
        report(wrapts=passing_through.attached_with_wrapt())
        report(passed_through=passing_through.try_every_hook())


if __name__ == "__main__":
    main()
