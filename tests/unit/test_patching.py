"""Attaching and removing wrappers, on a module of our own making."""

import asyncio
import functools
import importlib
import inspect
import pickle
import sys

import pytest
import wrapt

from vllm_tracing import guard
from vllm_tracing.probe.hooks.patching import Hook, Patcher
from vllm_tracing.probe.hooks.wrappers import Observing

SOURCE = """
import asyncio, functools

def function(first, second=5):
    return first, second

def taking_more(method):
    @functools.wraps(method)
    def decorated(*args, more=None, **kwargs):
        return method(*args, **kwargs)
    return decorated

class Target:
    def by_name(self, first=4, *, second=5):
        return first, second

    def by_position(self, first, /, second=5):
        return first, second

    def starred(self, first, second=5, *others, **options):
        return first, second

    def after_star(self, first, *others, second=5):
        return first, second

    @taking_more
    def decorated(self, first, second=5):
        return first, second

    def method(self, first, second=None):
        if isinstance(first, BaseException):
            raise first
        return first

    async def later(self, second):
        await asyncio.sleep(0)
        if isinstance(second, BaseException):
            raise second
        return second
"""


@pytest.fixture
def rig(tmp_path, monkeypatch):
    name = f"module_{tmp_path.name}"
    (tmp_path / f"{name}.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(tmp_path)

    class Rig:
        seen, patcher = [], Patcher()

        def hook(self, method="method", parameters=("second",), **callbacks):
            callbacks = callbacks or {"before": lambda _, second: self.seen.append(second)}
            return Hook(name, "Target", method, parameters, Observing(**callbacks), "a test")

        @property
        def target(self):
            return importlib.import_module(name).Target

    yield Rig()
    sys.modules.pop(name, None)


@pytest.mark.parametrize(
    "order", ["pi", "ip", "ppi", "pui", "pupi", "ipu", "ipup", "uip", "piuu", "puip"]
)
def test_patch_import_and_unpatch_in_any_order(rig, order):
    steps = {"p": lambda: rig.patcher.install([rig.hook()]), "u": rig.patcher.remove}
    for step in order:
        steps.get(step, lambda: rig.target)()
    on = order.replace("i", "").endswith("p")
    assert rig.target().method(1, 2) == rig.target().method(1, second=3) == 1
    assert rig.seen == ([2, 3] if on else [])
    assert hasattr(vars(rig.target)["method"], "__wrapped__") == on


def test_another_tools_wrapper_on_top_survives_our_removal(rig):
    rig.patcher.install([rig.hook()])
    wrapt.wrap_function_wrapper(rig.target, "method", lambda f, _, a, k: f(*a, **k) + 1)
    rig.patcher.remove()
    assert (rig.target().method(1, 2), rig.seen) == (2, [])
    rig.patcher.install([rig.hook()])
    assert (rig.target().method(1, 2), rig.seen) == (2, [2])


@pytest.mark.parametrize("ours_first", [True, False])
@pytest.mark.parametrize("through_the_class", [True, False])
@pytest.mark.parametrize("kind", ["wrapt", "functools"])
def test_another_tool_and_we_each_see_a_call_once(rig, kind, through_the_class, ours_first):
    def theirs(wrapped, instance, args, kwargs):
        rig.seen.append(("theirs", instance, *args))
        return wrapped(*args, **kwargs)

    def patch_theirs():
        if kind == "wrapt":
            return wrapt.wrap_function_wrapper(rig.target, "method", theirs)
        original = rig.target.method
        rig.target.method = functools.wraps(original)(
            lambda self, *args: theirs(functools.partial(original, self), self, args, {})
        )

    def patch_ours():
        rig.patcher.install([rig.hook(before=lambda *seen: rig.seen.append(("ours", *seen)))])

    target = rig.target()
    for patch in (patch_ours, patch_theirs) if ours_first else (patch_theirs, patch_ours):
        patch()
    assert (rig.target.method(target, 1, 2) if through_the_class else target.method(1, 2)) == 1
    assert sorted(rig.seen) == [("ours", target, 2), ("theirs", target, 1, 2)]


@pytest.mark.parametrize("by_name", [True, False])
def test_a_function_that_another_tool_has_wrapped_is_still_no_method(rig, by_name):
    def theirs(wrapped, instance, args, kwargs):
        rig.seen.append(("theirs", instance))
        return wrapped(*args, **kwargs)

    hook = rig.hook("function")._replace(owner="")
    module = importlib.import_module(hook.module)
    wrapt.wrap_function_wrapper(module, "function", theirs)
    rig.patcher.install([hook])
    assert (module.function(first=1, second=2) if by_name else module.function(1, 2)) == (1, 2)
    assert rig.seen == [2, ("theirs", None)]


def test_a_wrapper_is_wrapts_and_is_pickled_by_name_as_ray_needs(rig):
    function = rig.hook("function")._replace(owner="")
    rig.patcher.install([rig.hook(), rig.hook("later"), function])
    module = importlib.import_module(function.module)
    for wrapper in (rig.target.method, rig.target.later, module.function):
        assert isinstance(wrapper, wrapt.FunctionWrapper)
        assert pickle.loads(pickle.dumps(wrapper)) is wrapper


def test_a_wrapped_method_keeps_its_signature_and_kind(rig):
    before = inspect.signature(rig.target.method)
    rig.patcher.install([rig.hook(), rig.hook("later")])
    assert inspect.signature(rig.target.method) == before
    assert inspect.iscoroutinefunction(rig.target().later)
    assert inspect.iscoroutinefunction(rig.target.later)
    assert (asyncio.run(rig.target().later(second=3)), rig.seen) == (3, [3])


@pytest.mark.parametrize("method", ["by_name", "by_position", "starred", "after_star", "decorated"])
def test_any_kind_of_signature_takes_and_refuses_the_calls_that_it_did(rig, method):
    def outcomes():
        for args, kwargs in [
            *[((), {}), ((1,), {}), ((1, 2), {}), ((1,), {"second": 2}), ((1, 2, 3, 4), {})],
            *[((), {"first": 1}), ((1,), {"more": 3}), ((1, 2), {"second": 2})],
        ]:
            try:
                yield getattr(rig.target(), method)(*args, **kwargs)
            except TypeError as error:
                yield str(error)

    unpatched = list(outcomes())
    rig.patcher.install([rig.hook(method)])
    assert list(outcomes()) == unpatched
    assert 2 in rig.seen and set(rig.seen) <= {2, None}


def test_a_function_of_a_module_has_no_instance(rig):
    hook = rig.hook("function", before=lambda *arguments: rig.seen.append(arguments))
    rig.patcher.install([hook._replace(owner="")])
    assert importlib.import_module(hook.module).function(1, 2) == (1, 2)
    assert rig.seen == [(None, 2)]


def test_the_end_of_a_coroutine_is_seen_once_it_is_over(rig):
    def ended(_, noted, outcome):
        rig.seen.append(outcome)

    rig.patcher.install([rig.hook("later", after=ended, on_error=ended)])
    asyncio.run(rig.target().later(3))
    with pytest.raises(KeyError):
        asyncio.run(rig.target().later(KeyError()))
    assert rig.seen == [3, KeyError]


@pytest.mark.guard_fires
def test_a_hook_with_no_target_fails_alone(rig):
    hooks = [rig.hook("gone"), rig.hook(parameters=("renamed",)), rig.hook()]
    rig.patcher.install(hooks)
    rig.target().method(1, 2)
    assert (rig.seen, set(guard.failures)) == ([2], {"Target.gone", "Target.method"})
    assert [hook.survey().attaches for hook in hooks] == [False, False, True]


@pytest.mark.guard_fires
@pytest.mark.parametrize("error", [ValueError("its own"), SystemExit(3)])
def test_results_and_exceptions_pass_through_hooks_that_all_fail(rig, error):
    def broken(*_):
        raise RuntimeError("ours")

    rig.patcher.install([rig.hook(before=broken, after=broken, on_error=broken)])
    result = object()
    assert rig.target().method(result) is result
    with pytest.raises(type(error)) as raised:
        rig.target().method(error)
    assert raised.value is error and error.__context__ is None
    assert guard.failures["Target.method"] == 4
