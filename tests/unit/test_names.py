"""Some back ends nest attributes at the dots, so a name cannot be both a value and a parent."""

from tests.support.examples import STRUCTS
from vllm_tracing.schema import names
from vllm_tracing.schema.attributes import names_in
from vllm_tracing.schema.causes import CAUSES, SLOW_STEPS
from vllm_tracing.schema.coverage import FORMAT_ATTRIBUTE

# Each placeholder's values. One example stands for a family whose members the user chooses.
FAMILIES = {
    "<cause>": CAUSES,
    "<slow_step_cause>": SLOW_STEPS,
    "<part>": [*names.TIME_PARTS, *names.PREPROCESS_PARTS],
    "<setting>": ["max_num_seqs"],
    "<name>": ["x-example"],
}


def expand(name):
    parent, _, last = name.rpartition(".")
    return [f"{parent}.{member}" for member in FAMILIES[last]] if "<" in name else [name]


def attribute_names():
    declared = {name for kind in STRUCTS for name in names_in(kind)} - {"<key>"}
    labels = {label for metric in names.METRICS for label in metric.labels}
    return {member for name in declared for member in expand(name)} | labels


def clashes(exported):
    return sorted((a, b) for a in exported for b in exported if b.startswith(f"{a}."))


def test_no_attribute_is_a_dotted_prefix_of_another():
    exported = attribute_names() | {names.SIMULATED_RESOURCE, FORMAT_ATTRIBUTE}
    assert {"vllm.cause.time.queue_kv_cache", "vllm.time.decode", "vllm.freeze.of"} <= exported
    assert clashes(exported) == []


def test_a_clash_with_a_member_of_a_family_is_found():
    found = clashes(attribute_names() | {"vllm.time.queue.longest", "vllm.time.queued"})
    assert ("vllm.time.queue", "vllm.time.queue.longest") in found
    assert ("vllm.time.queue", "vllm.time.queued") not in found
