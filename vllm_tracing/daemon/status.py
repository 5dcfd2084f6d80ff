"""The answer to `vllm-tracing status`.

Its counts come from snapshots that the senders take on request, so they are true even while the
join is behind. The list of requests comes from the join, and is as old as `behind` says.
"""

import os
from collections import Counter
from itertools import islice
from time import monotonic_ns
from typing import Any

from vllm_tracing.daemon.intake import Sender
from vllm_tracing.daemon.journeys import live
from vllm_tracing.daemon.journeys.journey import SECOND
from vllm_tracing.daemon.part import Hub, Part, Task
from vllm_tracing.schema import settings
from vllm_tracing.schema.records import ApiInfo, EngineInfo, Query, Record, Snapshot
from vllm_tracing.transport.commands import SendSnapshot
from vllm_tracing.transport.listener import Peer

_SNAPSHOT_WAIT = SECOND // 2
_BEHIND_AFTER = SECOND
# Of more requests than can all be listed. A longer list would make the answer slow.
_RUNNING_LISTED, _IDLE_LISTED = 1024, 100


class Status(Part):
    def __init__(self, hub: Hub) -> None:
        super().__init__(hub)
        self._started = monotonic_ns()
        self._model: str | None = None

    def on_query(self, peer: Peer, query: Query) -> None:
        if query.name == "identify":
            pids = [sender.pid for sender in self.intake.senders.values()]
            peer.answer({"model": self._model, "pids": [*pids, os.getpid()]})
        elif query.name == "status":
            self.parts.tasks.append(self._answer(peer))

    def on_arrival(self, sender: Sender, record: Record | None) -> None:
        if isinstance(record, ApiInfo | EngineInfo):
            self._model = record.model or self._model

    def _answer(self, peer: Peer) -> Task:
        intake, asked, senders = self.intake, monotonic_ns(), self.intake.senders.values()
        intake.broadcast(SendSnapshot())
        while True:
            latest = {sender: sender.latest(Snapshot) for sender in senders}
            fresh = {s: each for s, each in latest.items() if each and each.time > asked}
            # Unless it is far behind, the join first takes what came before the snapshots.
            newest = max((snapshot.time for snapshot in fresh.values()), default=0)
            joined = intake.clock >= newest or intake.lag > _BEHIND_AFTER
            if (len(fresh) == len(senders) and joined) or monotonic_ns() - asked > _SNAPSHOT_WAIT:
                break
            yield
        if peer in intake.listener.peers:
            peer.answer(self._report(fresh, monotonic_ns()))

    def _report(self, fresh: dict[Sender, Snapshot], now: int) -> dict[str, Any]:
        intake, senders = self.intake, list(self.intake.senders.values())
        behind = intake.lag if intake.lag > _BEHIND_AFTER else 0
        clock = intake.clock if behind else now
        report = {
            "export_pid": os.getpid(),
            "model": self._model,
            "uptime": (now - self._started) / SECOND,
            "open_journeys": len(self.table.open),
            "in_flight": _in_flight(list(fresh.values())) if len(fresh) == len(senders) else None,
            "behind": behind / SECOND,
            "server_has_exited": intake.deserted_at is not None,
            "spool": {
                "bytes": intake.spool.bytes,
                "limit": intake.spool.limit,
                "times_full": intake.times_full,
            },
            "export": self.exporter.health(),
            "processes": [
                {
                    "pid": sender.pid,
                    "responsive": sender in fresh,
                    "open": fresh[sender].entries if sender in fresh else None,
                }
                for sender in senders
            ],
            "incompatible_processes": [
                {"pid": peer.pid, "version": str(peer.greeting)}
                for peer in intake.listener.peers
                if peer.is_incompatible
            ],
            "engines": [row for s in senders for row in _engine_rows(s, fresh.get(s), clock)],
            "requests": self._request_rows([] if behind else list(fresh.values()), clock),
        }
        for part in self.parts:
            report |= part.status()
        if settings.SPAN_PROCESSOR.get():
            _hide_client_text(report)
        return report

    def _request_rows(self, snapshots: list[Snapshot], clock: int) -> list[dict[str, Any]]:
        tokens: dict[str, int] = {}
        for snapshot in snapshots:
            for join_key, count in snapshot.rows:
                if count is not None:
                    tokens[join_key] = max(count, tokens.get(join_key, 0))
        journeys = self.table.open.unpacked()
        if len(self.table.open) > live.MAX_LISTED:
            # Of a long queue only a part is listed, and never in place of a running request.
            running = (journey for journey in reversed(journeys) if not journey.is_idle)
            idle = (journey for journey in journeys if journey.is_idle)
            journeys = [*islice(running, _RUNNING_LISTED), *islice(idle, _IDLE_LISTED)]
        return live.request_rows(journeys, self.table.engines, tokens, clock)


def _in_flight(snapshots: list[Snapshot]) -> int:
    """Each kind of tracker holds the same requests, or those that have reached it so far."""
    totals: Counter[str] = Counter()
    for snapshot in snapshots:
        totals.update(snapshot.open)
    return max(totals.values(), default=0)


def _engine_rows(sender: Sender, snapshot: Snapshot | None, clock: int) -> list[dict[str, Any]]:
    rows = {number: live.engine_row(log, clock) for number, log in sender.source.engines.items()}
    for number, running, waiting in snapshot.queues if snapshot else ():
        if number in rows:
            rows[number] |= {"running": running, "waiting": waiting}
    return list(rows.values())


def _hide_client_text(report: dict[str, Any]) -> None:
    """A span processor may be there to redact, and has not seen a request that is in flight."""
    for row in report["requests"]:
        row["id"] = row["tenant"] = None
    report.pop("tenants", None)
