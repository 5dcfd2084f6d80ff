"""`explain --price`. At 3,600 an hour, a cost is a number of GPU-seconds."""

import pytest
from pytest import approx

from tests.tools import tracefile
from tests.tools.tracefile import decided, engine_span
from vllm_tracing.schema import names


def started(engine=0, **settings):
    values = {f"vllm.config.{name}_parallel_size": size for name, size in settings.items()}
    return engine_span("vllm.engine.startup", -9, -1, values | {"vllm.engine.index": engine})


def traffic():
    """In 101.11 s, `chat` takes 75 times 0.2 s of the device, and `batch` 25 times 1 s."""
    return [
        decided(f"r{n}", n, own=(0.1 if n % 4 else 0.9, 2.0), values={"vllm.tenant": tenant})
        for n in range(100)
        for tenant in ["chat" if n % 4 else "batch"]
    ]


def cost(explain, made, *words):
    return explain(made, "--price", "3600", "--json", *words).json["cost"]


@pytest.mark.parametrize("is_sampled", [False, True])
def test_tenants_pay_for_every_gpu_of_their_engine_and_idle_time_is_apart(
    explain, tmp_path, is_sampled
):
    made = tracefile.logged(tmp_path, traffic(), []) if is_sampled else traffic()
    # The second rank got no request, and is paid for too.
    found = cost(explain, made + [started(n, tensor=2, pipeline=3, data=2) for n in (0, 1)])
    assert {t["value"]: t["cost"] for t in found["tenants"]} == approx({"batch": 150, "chat": 90})
    # The log shows that no request came in the second between the start and the first one.
    seconds = 101.11 + is_sampled
    assert (found["gpus"], found["total"]) == approx((12, 12 * seconds))
    assert found["idle"] == approx(12 * seconds - 240)
    assert found["requests"]["per_million_tokens"] == approx(240 / 11_100 * 1e6)
    assert found["tenants"][0]["per_million_output_tokens"] == approx(150 / 275 * 1e6)


def up(ready, *noted):
    notes = [engine_span(names.COVERAGE_SPAN, at, at, {"vllm.coverage.ratio": 1.0}) for at in noted]
    return [engine_span("vllm.engine.startup", ready - 30, ready, {}), *notes]


@pytest.mark.parametrize(
    ("first_part", "words", "seconds"),
    [
        (0, (), 500 + 400),
        (0, ("--since", "07:59:00"), 60 + 400),
        (0, ("--until", "08:05:00"), 500 + 300),
        # A rotated file repeats the start, and what came after that is in another file.
        (1, (), 400 - 100),
    ],
)
def test_idle_time_before_the_first_request_and_after_the_last_is_paid_for(
    explain, tmp_path, first_part, words, seconds
):
    log = tracefile.logged(tmp_path, [decided(f"r{n}", n) for n in range(200)], [])[first_part:]
    found = cost(explain, [*up(-500, -520, 400), *log], *words)
    used = 0.2 * 100 * len(log)
    assert (found["total"], found["idle"]) == approx((seconds, seconds - used))


def test_a_replica_that_got_no_request_is_paid_for(tool, tmp_path):
    contents = {"busy": traffic(), "idle": up(-50, -70, -10, 50, 90)}
    paths = [tracefile.write(tmp_path / n, own, {"host.name": n}) for n, own in contents.items()]
    found = tool("explain", *paths, "--price", "3600", "--json").json["cost"]
    assert (found["gpus"], found["total"]) == approx((2, 101.11 + 100))


def test_what_others_used_is_not_idle_time(explain):
    found = cost(explain, traffic(), "--where", "tenant=chat")
    assert (found["requests"]["cost"], found["other"], found["idle"]) == approx((15, 25, 61.11))
    assert found["notes"] == ["An engine whose settings are not in the files counts as one GPU."]


def test_a_period_costs_its_own_length(explain):
    found = cost(explain, traffic(), "--since", "08:00:20", "--until", "08:01:00")
    assert (found["total"], found["requests"]["cost"]) == approx((40, 16), rel=0.03)


def test_each_half_of_a_split_request_is_priced_by_its_node(tool, tmp_path):
    paths = []
    for role, start, own, gpus in (("prefill", 0, (1, 0), 4), ("decode", 1.1, (0.1, 2), 1)):
        half = decided("r", start, own=own, values={"vllm.split.role": role, "vllm.split.id": "7"})
        paths += [
            tracefile.write(tmp_path / role, [half, started(tensor=gpus)], {"host.name": role})
        ]
    whole = tool("explain", *paths, "--price", "3600", "--json").json["cost"]
    assert (whole["gpus"], whole["requests"]["cost"]) == approx((5, 4.2))
    assert whole["requests"]["input_tokens"] == 100
    nodes = tool("explain", *paths, "--price", "3600", "--json", "--by", "server").json["cost"]
    assert {g["value"]: g["cost"] for g in nodes["groups"]} == approx({"prefill": 4, "decode": 0.2})
    assert nodes["requests"] == approx(whole["requests"])
    assert "judged by itself" in tool("explain", *paths, "--slo=ttft=1s", "--by=server").prose


@pytest.mark.parametrize("price", ["2.50", "$2.50", "2,50 €", " 2.5"])
def test_a_price_is_read_as_people_write_it(explain, price):
    text = explain(traffic(), "--price", price).prose
    assert "At 2.50 an hour, 101.1 s of GPU time on 1 GPU cost 0.0702: 0.0278 (40%) for" in text


@pytest.mark.parametrize("price", ["cheap", "-1", "0", "nan", "inf", "1,000", ".50", "", "1e400"])
def test_a_bad_price_shows_the_right_form(tool, capsys, price):
    with pytest.raises(SystemExit):
        tool("explain", "file", f"--price={price}")
    assert "such as 2.50" in capsys.readouterr().err


def test_a_file_without_device_time_has_no_cost(tool):
    result = tool(
        "explain", tracefile.FIXTURES / "format-1-demo.jsonl.gz", "--price", "2", "--json"
    )
    assert result.json["cost"] is None and "device time" in result.err


def test_the_bill_is_never_above_what_the_gpus_cost(explain):
    made = [decided(f"r{n}", n / 2, own=(0.9, 2.0)) for n in range(40)]
    found = cost(explain, made, "--since", "08:00:05", "--until", "08:00:15")
    assert (found["gpus"], found["total"], found["requests"]["cost"]) == approx((1, 10, 10))
