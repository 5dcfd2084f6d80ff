"""The short facts about a request that the terminal and the page both list."""

from vllm_tracing.analysis.figures import is_clearly_above
from vllm_tracing.analysis.model import Core, Request
from vllm_tracing.analysis.wording import duration, label


def _beside(engine: float | None, sent: float | None) -> str | None:
    """The time on the wire is worth its room only where it differs from the engine's."""
    if engine and sent and is_clearly_above(sent, engine):
        return f"{duration(engine)}, {duration(sent)} as sent"
    return duration(engine or sent) if engine or sent else None


def _miss(core: Core | None) -> str | None:
    if core is None or not core.miss_reason:
        return None
    text = "new prefix" if core.miss_reason == "new" else core.miss_reason
    text += f", {core.missed_tokens:,} tokens" if core.missed_tokens else ""
    return text + (f" last used {duration(core.miss_age)} before" if core.miss_age else "")


def facts_of(request: Request) -> list[tuple[str, str]]:
    """Labels and values, of what is known. Values can hold client text."""
    cores, verdict = request.cores, request.verdict
    external = sum(core.external_cached_tokens or 0 for core in cores)
    drafted = sum(core.drafted_tokens or 0 for core in cores)
    accepted = sum(core.accepted_tokens or 0 for core in cores)
    engines = sorted({core.engine for core in cores if core.engine is not None})
    finishes = {core.finish_status for core in cores if core.finish_status}
    finish = ", ".join(sorted(finishes))
    sent = label(request.client_finish_reasons or [])
    if sent not in ("", finish, "stop"):
        finish = f"{sent} (the engine's: {finish})"
    tokens = []
    if request.input_tokens is not None:
        cached = f" ({request.cached_tokens:,} cached)" if request.cached_tokens else ""
        tokens.append(f"{request.input_tokens:,} in{cached}")
    if request.output_tokens is not None:
        tokens.append(f"{request.output_tokens:,} out")
    facts = {
        "route": request.route or request.operation,
        "HTTP": str(request.http_status) if request.http_status not in (None, 200) else None,
        "custom_id": request.custom_id,
        "model": request.model,
        "tenant": request.tenant,
        "engine": ", ".join(map(str, engines)) if any(engines) else None,
        "tokens": ", ".join(tokens),
        "asked for": ", ".join(f"{name}={value}" for name, value in request.shape.items() if value),
        "finish": finish if request.outcome == "success" else None,
        "first token (TTFT)": _beside(request.first_token, request.first_chunk),
        "per token (TPOT)": request.per_token and duration(request.per_token),
        "longest gap": _beside(request.longest_gap, request.stream_gap),
        "cache miss": _miss(request.main_core),
        "from KV connector": external and f"{external:,} tokens",
        "drafts accepted": drafted and f"{accepted:,} of {drafted:,}",
        "device time": verdict.device_time and duration(verdict.device_time),
        "cost others": verdict.delayed_others and duration(verdict.delayed_others),
        "kept for": request.kept_for,
    }
    return [(name, str(value)) for name, value in facts.items() if value]
