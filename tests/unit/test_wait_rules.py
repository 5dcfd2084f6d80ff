"""The admission rules that the simulated device cannot show, and what watching leaves behind."""

from types import SimpleNamespace

from vllm_tracing.probe.extractors import waiting
from vllm_tracing.probe.hooks.obstacles import Obstacles


class Queue(list):
    def peek_request(self):
        return self[0]


class Scheduler(SimpleNamespace):
    def _try_schedule_encoder_inputs(self, request):
        return [], 0, 0


def scheduler_with(**fields):
    config = SimpleNamespace(max_num_batched_tokens=100, enable_chunked_prefill=True)
    limits = {"max_num_running_reqs": 64, "max_num_scheduled_tokens": 100, "lora_config": None}
    return Scheduler(
        scheduler_config=config, connector=None, waiting=Queue([1]), **limits, **fields
    )


def test_draft_slots_take_the_last_tokens():
    drafting = SimpleNamespace(speculative_config=SimpleNamespace(max_num_new_slots_for_drafting=1))
    scheduler = scheduler_with(vllm_config=drafting)
    obstacles = Obstacles(scheduler, {})
    assert obstacles.shared(scheduler, running=10, batch=10, tokens=89) == "draft_slots"
    assert obstacles.shared(scheduler, running=10, batch=10, tokens=80) == "unknown"


def test_only_the_admission_loops_refusals_count_and_no_wrapper_stays():
    scheduler = scheduler_with()
    obstacles = Obstacles(scheduler, {})
    for looks_at_the_queue, reason in ((False, "unknown"), (True, "encoder_budget")):
        obstacles.admission.begin(scheduler)
        if looks_at_the_queue:
            scheduler.waiting.peek_request()
        assert scheduler._try_schedule_encoder_inputs(None) == ([], 0, 0)
        obstacles.admission.end()
        assert obstacles.shared(scheduler, running=1, batch=1, tokens=1) == reason
        assert waiting.PEEK not in vars(scheduler.waiting)
        assert "_try_schedule_encoder_inputs" not in vars(scheduler)


class Manager:
    """Touching its dictionary would slow vLLM's own look-ups on it, for each token from then on."""

    touched = []

    def __getattribute__(self, name):
        if name == "__dict__":
            Manager.touched.append(name)
        return super().__getattribute__(name)

    def __setattr__(self, name, value):
        Manager.touched.append(name)

    def allocate_slots(self, request):
        return None


def test_a_full_cache_is_seen_and_its_manager_is_left_untouched():
    scheduler = scheduler_with(kv_cache_manager=(manager := Manager()))
    obstacles = Obstacles(scheduler, {})
    admission = obstacles.admission
    admission.begin(scheduler)
    scheduler.kv_cache_manager.allocate_slots("running")
    assert obstacles.step.refusal is None
    waiting_request = scheduler.waiting.peek_request()
    scheduler.kv_cache_manager.allocate_slots(waiting_request)
    assert isinstance(scheduler.kv_cache_manager, Manager)
    admission.end()
    assert obstacles.step.refusal == "kv_cache"
    assert scheduler.kv_cache_manager is manager
    assert not Manager.touched
