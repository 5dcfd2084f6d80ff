"""Replicas and releases at equal work, on made-up servers whose speed and load are known."""

import pytest

from tests.tools.busy import on, serve
from tests.tools.test_investigating import traffic
from tests.tools.tracefile import decided, engine_span, logged, write
from vllm_tracing.schema import names
from vllm_tracing.schema.coverage import FORMAT_ATTRIBUTE


def by(factor):
    return {"slow": lambda _: factor}


def findings(tool, files):
    found = tool("explain", *files, "--json").json
    return [
        {each["server"]: each["factor"] for each in found[f"{kind}_servers"]}
        for kind in ("slow", "busy")
    ]


def test_a_slow_replica_is_told_from_a_busy_one(tool, tmp_path):
    equal = [on(tmp_path, f"gpu-{n}", serve(n, 120)) for n in range(6)]
    hot, liked = serve(6, 120, **by(1.3)), serve(7, 120, rate=3)
    odd = on(tmp_path, "hot", hot), on(tmp_path, "liked", liked)
    assert findings(tool, [*equal, *odd]) == [
        {"hot": pytest.approx(1.3, rel=0.03)},
        {"liked": pytest.approx(1.5, rel=0.15)},
    ]
    prose = tool("explain", *equal, *odd).prose
    assert "Replicas hot is slow: its steps take 1." in prose and "and 3 more" in prose
    assert "None of the 6 is clearly slower or busier." in tool("explain", *equal).prose


def test_a_replica_that_is_up_only_at_the_peak_has_no_more_load(tool, tmp_path):
    def day(seed):
        return serve(seed, 50, rate=1) + serve(seed + 9, 40, rate=4, start=55)

    files = [on(tmp_path, f"gpu-{n}", day(n)) for n in range(2)]
    assert findings(tool, [*files, on(tmp_path, "extra", serve(5, 40, rate=4, start=55))]) == [
        {},
        {},
    ]


def test_replicas_of_one_host_have_the_names_that_they_were_given(tool, tmp_path):
    files = [
        on(tmp_path, "box", serve(n, 30, **by(factor)), service_instance_id=f"card{n}-0123abcd")
        for n, factor in enumerate([1, 1.8])
    ]
    assert findings(tool, files)[0] == {"box/card1": pytest.approx(1.8, rel=0.05)}


def test_without_a_timeline_no_replica_is_called_healthy(tool, tmp_path):
    prose = tool("explain", *(on(tmp_path, f"gpu-{n}", traffic(40, seed=n)) for n in (1, 2))).prose
    assert "The speed of 2 replicas is unknown" in prose and "None of the 2" not in prose


@pytest.mark.parametrize(
    ("options", "code"), [({}, 0), (by(1.15), 3), (by(0.8), 0), ({"rate": 4}, 0), ({"rate": 1}, 0)]
)
def test_check_fails_only_for_a_regression(tool, tmp_path, options, code):
    for seed in range(3):
        files = on(tmp_path, "a", serve(seed)), on(tmp_path, "b", serve(seed + 10, **options))
        assert tool("compare", *files, "--check").code == code
    result = tool("compare", *files)
    assert result.code == 0 and ("A regression beyond noise" in result.prose) == bool(code)


@pytest.mark.parametrize(
    ("trouble", "key"),
    [
        (lambda _: {"lost": {"queue_kv_cache": 0.025}}, "first_token.p50"),
        (lambda t: t % 10 < 1 and {"outcome": "engine_error"}, "engine_error"),
    ],
)
def test_a_regression_that_is_not_the_devices(tool, tmp_path, trouble, key):
    files = on(tmp_path, "a", traffic()), on(tmp_path, "b", traffic(seed=1, trouble=trouble))
    result = tool("compare", *files, "--check", "--json")
    assert result.code == 3 and key in result.json["regressions"]


def test_too_little_traffic_is_said_so(tool, tmp_path):
    files = on(tmp_path, "a", traffic(3)), on(tmp_path, "b", traffic(3, seed=1))
    result = tool("compare", *files, "--check")
    assert result.code == 0 and "Too little traffic to tell" in result.prose


def test_one_file_is_split_by_time(tool, tmp_path):
    file = on(tmp_path, "a", serve(1, 120, slow=lambda time: 1.2 if time > 60 else 1))
    result = tool("compare", file, "--at", "8:01", "--check", "--json")
    [step] = [row for row in result.json["rows"] if row["key"] == "step_time"]
    assert (result.code, step["ratio"]) == (3, pytest.approx(1.2, rel=0.03))
    assert "outside the traces" in tool("compare", file, "--at", "9:00").err
    assert "No request arrived before" in tool("compare", file, "--at", "7:00").err


@pytest.mark.parametrize(
    ("old", "new", "start", "key"),
    [("f3a", "0b1", 70, ""), ("1.9", "1.10", 0, ""), ("f3a", "0b1", 0, "=f3a")],
    ids=["in turn", "a canary", "named"],
)
def test_files_are_split_by_release(tool, tmp_path, old, new, start, key):
    files = [
        on(tmp_path, "b", serve(2, start=start, **by(1.15)), service_version=new),
        on(tmp_path, "a", serve(1), service_version=old),
    ]
    result = tool("compare", *files, "--by", f"service.version{key}", "--check", "--json")
    assert (result.code, result.json["before"]["name"]) == (3, f"service.version={old}")


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("service.version", "Say which is before: --by service.version=VALUE."),
        ("service.version=c", "They have a, b."),
        ("model", "nothing to compare: model is tiny-model throughout"),
        ("version", "Did you mean service.version?"),
    ],
)
def test_an_unclear_split_is_refused(tool, tmp_path, key, message):
    files = [on(tmp_path, name, traffic(20), service_version=name) for name in "ab"]
    result = tool("compare", *files, "--by", key)
    assert result.code == 1 and message in result.err


def test_a_hole_in_the_files_of_others_is_no_extra_load(tool, tmp_path):
    files = []
    for number in range(3):
        made = [decided(f"r{n}", n / 10) for n in range(1000)]
        log = logged(tmp_path, made, [])
        files.append(on(tmp_path, f"gpu-{number}", log[:3] + log[7:] if number else log))
    assert findings(tool, files) == [{}, {}]


def test_what_a_side_could_not_record_is_no_changed_setting(tool, tmp_path):
    def side(name, version, settings, **resource):
        values = {f"vllm.config.{key}": value for key, value in settings.items()}
        start = engine_span(names.STARTUP_SPAN, -9, -1, values | {"vllm.version": version})
        return write(tmp_path / name, [start, decided("a")], resource)

    old = side("old", "0.35.0", {"max_num_seqs": 4}, **{FORMAT_ATTRIBUTE: None})
    new = side("new", None, {"max_num_seqs": 4, "renderer_num_workers": 1, "max_loras": 2})
    assert tool("compare", old, new, "--json").json["settings"] == [
        {"name": "max_loras", "before": None, "after": 2}
    ]
