"""One process runs every scene, as importing vLLM is most of an engine's start."""

import pytest

from tests.causes.device import DeviceLog
from tests.scheduling import script
from tests.support.script import run_script

SCENES = "hybrid_cache priority prefill_interval prefill_hold connector prefix_cache drafts".split()
SCENES += ["long_queue", "pipeline"]


@pytest.fixture(scope="package")
def run(tmp_path_factory):
    env = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "OTEL_SPAN_EVENT_COUNT_LIMIT": "4096"}
    directory = tmp_path_factory.mktemp("scheduling")
    done = run_script(script.__file__, directory, *SCENES, env=env, step_ms=4, token_us=50)
    assert done.warnings() == []
    done.device = DeviceLog(done.device_log_path)
    done.by_name = {trace.attributes["gen_ai.request.id"]: trace for trace in done.traces()}
    return done
