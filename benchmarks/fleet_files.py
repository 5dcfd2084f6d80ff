"""What a fleet's files cost to keep and to read, from one server's trace file.

    python -m benchmarks.fleet_files TRACES

TRACES is ten busy minutes or so, all sampled, as `benchmarks.investigation` records them. The fleet
is simulated: copies of that file under other hosts, times and ids. It exits with 1 on a miss.
"""

import argparse
import gzip
import json
import math
import random
import re
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from benchmarks.readers import run
from benchmarks.targets import conclude
from vllm_tracing.daemon.export.otlp.trace_file import BUDGET
from vllm_tracing.schema import names, settings
from vllm_tracing.schema.attributes import name_of
from vllm_tracing.schema.verdict import Verdict

REPLICAS, RATIO = 40, 0.05
MOST_SECONDS, MOST_MEGABYTES = 30, 1000
A_DAY = 7 * 86_400
_REQUEST = f'"name":"{names.REQUEST_SPAN}"'
_UNUSUAL = f'"{name_of(Verdict, "unusual")}"'
_SPAN_IDS = re.compile(r'"vllm\.log\.span_id","value":{"stringValue":"\[(.*?)\]')
# What differs between copies: times, the first digits of ids, the server and the log's count.
_VARIABLE = re.compile(
    r'(?<=UnixNano":")(?P<time>\d+)|(?<=")(?P<id>[0-9a-f]{4})(?=(?:[0-9a-f]{12}|[0-9a-f]{28})\\?")'
    r'|(?:(?<="host.name","value":{"stringValue":")|(?<=instance.id","value":{"stringValue":"))'
    r'(?P<host>[^"]*)|(?<=rows_before","value":{"intValue":")(?P<count>\d+)'
)


def kind_of(line: str) -> str:
    if _REQUEST in line:
        return "traces"
    return "request log" if f'"{names.REQUEST_LOG_SPAN}"' in line else "timeline and notes"


def sizes(lines: list[str]) -> list[str]:
    requests = sum(_REQUEST in line for line in lines)
    print("| Bytes for each request | Plain | gzip |\n|---|--:|--:|")
    for kind in (*Counter(map(kind_of, lines)), "all"):
        data = "".join(line for line in lines if kind in (kind_of(line), "all")).encode()
        packed = len(gzip.compress(data, 6)) / requests
        print(f"| {kind} | {len(data) / requests:,.0f} | {packed:,.0f} |")
    days = BUDGET * settings.FILE_MAX_SIZE.default / packed / A_DAY
    print(f"\nThe default rotation keeps {days:.1f} days at 7 requests a second, all sampled.\n")
    return [] if days >= 1 else ["a day does not fit the rotation"]


def sampled(lines: list[str], keeps: bool = True) -> list[str]:
    """As the server would have written it at the ratio. It `keeps` unusual losses beyond that."""
    rng = random.Random(0)
    kept = [
        line
        for line in lines
        if _REQUEST not in line or rng.random() < RATIO or (keeps and _UNUSUAL in line)
    ]
    ids = {re.findall(r'"spanId":"(\w+)', line)[0] for line in kept if _REQUEST in line}

    def thin(match: re.Match[str]) -> str:
        own = [each if each.strip('\\"') in ids else "null" for each in match[1].split(",")]
        return match[0].replace(match[1], ",".join(own))

    return [_SPAN_IDS.sub(thin, line) for line in kept]


def copies(lines: list[str], requests: int, rounds: int, replicas: int = REPLICAS) -> Iterator[str]:
    text = "".join(lines)
    found = list(_VARIABLE.finditer(text))
    template = _VARIABLE.sub("%s", text.replace("%", "%%"))
    times = sorted(int(match[0]) for match in found if match.lastgroup == "time")
    length_ns = math.ceil((times[-1] - times[len(times) // 500]) / 1e9) * 10**9
    for number in range(rounds * replicas):
        turn, replica = divmod(number, replicas)
        shifts = {"time": turn * length_ns, "count": turn * requests}
        texts = {"id": f"{number:04x}", "host": f"replica-{replica}"}
        fields = ((match.lastgroup or "", match[0]) for match in found)
        yield template % tuple(texts.get(kind) or int(old) + shifts[kind] for kind, old in fields)


def fleet(lines: list[str], least: int, folder: Path, keeps: bool) -> list[str]:
    requests = sum(_REQUEST in line for line in lines)
    rounds, path = math.ceil(least / requests / REPLICAS), folder / "fleet.jsonl"
    with path.open("w") as file:
        file.writelines(copies(sampled(lines, keeps), requests, rounds))
    cost, output = run("explain", path, "--json")
    summary = json.loads(output)
    print(
        f"{summary['requests']:,} requests of {len(summary['servers'])} replicas, with "
        f"{summary['traces']:,} traces, in {path.stat().st_size / 1e6:,.0f} MB: explain takes "
        f"{cost.cpu_seconds:.1f} s of CPU and {cost.megabytes:.0f} MB."
    )
    misses = {
        "explain lost requests": summary["requests"] != requests * rounds * REPLICAS,
        "explain's time": cost.cpu_seconds > MOST_SECONDS,
        "explain's memory": cost.megabytes > MOST_MEGABYTES,
    }
    return [name for name, is_missed in misses.items() if is_missed]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("traces", type=Path)
    parser.add_argument("--requests", type=int, default=1_000_000, help="0 leaves the fleet out")
    parser.add_argument("--only-sampled", action="store_true", help="keep no trace beyond the 5%%")
    args = parser.parse_args()
    lines = args.traces.read_text().splitlines(True)
    missed = sizes(lines)
    if args.requests:
        with tempfile.TemporaryDirectory() as folder:
            missed += fleet(lines, args.requests, Path(folder), keeps=not args.only_sampled)
    return conclude(missed)


if __name__ == "__main__":
    sys.exit(main())
