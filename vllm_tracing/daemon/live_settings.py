"""Carries out `vllm-tracing set`: checks the values, passes them on, and undoes them on time."""

from collections.abc import Callable, Mapping, Sequence
from time import monotonic_ns
from typing import Any

from vllm_tracing import guard
from vllm_tracing.daemon.intake import Sender
from vllm_tracing.daemon.journeys.journey import SECOND
from vllm_tracing.daemon.part import Hub, Part, Task
from vllm_tracing.schema import parsers, settings
from vllm_tracing.schema.records import Change, LiveSettings, Query, Record
from vllm_tracing.transport.listener import Peer

SETTABLE: dict[str, settings.Setting[Any]] = {
    setting.variable: setting
    for setting in (
        settings.ENABLED,
        settings.SAMPLER,
        settings.SAMPLER_ARG,
        settings.KEEP_SLOWER_THAN,
        settings.STEP_SAMPLE_RATE,
        settings.FILE,
    )
}
# A plug-in sampler, which may take any argument, can be loaded only at the start.
_STRICTER: dict[str, Callable[[str], Any]] = {
    settings.SAMPLER.variable: parsers.one_of(*settings.STANDARD_SAMPLERS),
    settings.SAMPLER_ARG.variable: parsers.share,
}
_CONFIRM_WITHIN = 2 * SECOND
_MAX_CHANGES = 256


def checked(variable: str, value: str) -> str:
    """The value as the senders will get it. Raises ValueError with a sentence for the user."""
    if variable not in SETTABLE:
        raise ValueError(
            f"{variable[:80]} cannot be changed in a running server. "
            f"These can: {', '.join(SETTABLE)}"
        )
    value = value.strip()
    if not value:  # As in the environment, this asks for the default.
        return "true" if variable == settings.ENABLED.variable else value
    parse = _STRICTER.get(variable, SETTABLE[variable].parse)
    try:
        parsed = parse(value)
    except ValueError as expected:
        raise ValueError(f"{variable}={value[:80]!r}: expected {expected}") from None
    return str(parsed).lower() if isinstance(parsed, bool) else value


class Control(Part):
    """The newest change of a variable is in force; when it expires, the one before it is again."""

    period = 0

    def __init__(self, hub: Hub) -> None:
        super().__init__(hub)
        self._live = LiveSettings()
        self._first_sampler = settings.SAMPLER.get()

    def on_arrival(self, sender: Sender, record: Record | None) -> None:
        if not isinstance(record, LiveSettings):
            return
        if record.revision > self._live.revision:  # From the export process before this one.
            self._adopt(record)
        elif record.revision < self._live.revision:
            sender.peer.send(self._live)

    def tick(self, now: int) -> None:
        changes = self._live.changes
        if expired := [c for c in changes if c.until is not None and c.until <= now]:
            self._adopt(LiveSettings(now, [c for c in changes if c not in expired]))
            guard.log.info(f"A timed setting has ended; now {_in_force(expired)}.")

    def status(self) -> dict[str, Any]:
        now, newest = monotonic_ns(), {change.variable: change for change in self._live.changes}
        return {
            "paused": settings.is_paused(),
            "settings": [
                {
                    "name": change.variable,
                    "value": change.value,
                    "seconds_left": change.until and max(change.until - now, 0) / SECOND,
                }
                for change in newest.values()
            ],
        }

    def on_query(self, peer: Peer, query: Query) -> None:
        if query.name == "set":
            self._set(peer, **query.arguments)

    def _set(
        self, peer: Peer, values: dict[str, str], seconds: float | None = None, reset: bool = False
    ) -> None:
        now, earlier = monotonic_ns(), self._live.changes
        try:
            values = {name: checked(name, value) for name, value in values.items()}
            until = now + int(seconds * SECOND) if seconds else None
            changes = [c for c in earlier if not (reset or _is_outlasted(c, values, until))]
            changes += [Change(name, value, until) for name, value in values.items()]
            self._check_together(values, changes)
            # Last, as it is the only check that also acts.
            if path := values.get(settings.FILE.variable):
                self.exporter.set_file(settings.FILE.parse(path))
        except ValueError as problem:
            peer.answer({"error": f"{str(problem).rstrip('.')}. Nothing was changed"})
            return
        self._adopt(LiveSettings(now, changes))
        if changed := [c for c in (*changes, *earlier) if c.variable in values or c not in changes]:
            period = f", for {seconds:g} s" if seconds else ""
            guard.log.info(f"Set by process {peer.pid}: {_in_force(changed)}{period}.")
        self.parts.tasks.append(self._confirm(peer, now))

    def _confirm(self, peer: Peer, revision: int) -> Task:
        """A revision is the time of its change."""
        while True:
            senders = [sender for sender in self.intake.senders.values() if not sender.leaving]
            silent = [sender.pid for sender in senders if _revision_of(sender) < revision]
            if not silent or monotonic_ns() - revision > _CONFIRM_WITHIN:
                break
            yield
        peer.answer({**self.status(), "processes": len(senders), "unconfirmed": silent})

    def _check_together(self, values: Mapping[str, str], changes: Sequence[Change]) -> None:
        if len(changes) > _MAX_CHANGES:
            raise ValueError(f"Over {_MAX_CHANGES} timed changes are pending; --reset ends them")
        newest = LiveSettings(changes=changes).values
        sampler = newest.get(settings.SAMPLER.variable, self._first_sampler).lower()
        if values.get(settings.SAMPLER_ARG.variable) and not sampler.endswith("traceidratio"):
            raise ValueError(
                f"The sampler is {sampler or settings.SAMPLER.default}, which takes no ratio. "
                f"Also set {settings.SAMPLER.variable}=parentbased_traceidratio"
            )

    def _adopt(self, live: LiveSettings) -> None:
        self._live = live
        settings.override(live.values)
        self.intake.broadcast(live)
        try:
            self.exporter.set_file(settings.FILE.get())
        except ValueError as problem:
            self.exporter.set_file(None)
            guard.log.warning(f"No trace file is written: {problem}")


def _revision_of(sender: Sender) -> int:
    return (sender.latest(LiveSettings) or LiveSettings()).revision


def _is_outlasted(change: Change, values: Mapping[str, str], until: int | None) -> bool:
    if change.variable not in values:
        return False
    return until is None or (change.until is not None and change.until <= until)


def _in_force(changes: Sequence[Change]) -> str:
    texts = {change.variable: settings.text_of(change.variable) for change in changes}
    return ", ".join(
        f"{name}={text!r}" if text else f"{name} unset" for name, text in texts.items()
    )
