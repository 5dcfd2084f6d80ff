"""The dashboard from top to bottom: its rows, and the searches for traces."""

from dashboards.generator.replicas import REPLICAS
from dashboards.generator.rows import CACHE, CLIENTS, HEALTH, OBSTACLES, SLO, SUMMARY, TENANTS
from vllm_tracing.schema import names

OPEN_ROWS = {
    "Is it slow, and why?": SUMMARY,
    "Are we meeting the SLO?": SLO,
    "Which replica stands out?": REPLICAS,
    "What do clients see?": CLIENTS,
    "What gets in the way?": OBSTACLES,
}
COLLAPSED_ROWS = {
    "Which tenant uses the server, and which one pays?": TENANTS,
    "Does the cache help?": CACHE,
    "Is tracing healthy?": HEALTH,
}

# Backticks, since Grafana's regex format writes backslashes.
_SERVICE = (
    "resource.service.name =~ `${service:regex}`"
    " && resource.service.instance.id =~ `${replica:regex}`"
)
_MODEL = "span.gen_ai.request.model =~ `${model:regex}`"
_REQUESTS = f'name = "{names.REQUEST_SPAN}" && {_SERVICE} && {_MODEL}'
TRACE_SEARCHES = {
    "Requests with an unusual loss": (
        f"{{{_REQUESTS} && span.vllm.cause.unusual = true}}"
        " | select(span.gen_ai.request.id, span.vllm.cause.text)"
    ),
    "Requests that did not succeed": (
        f'{{{_REQUESTS} && span.vllm.outcome != "success"}} | select(span.gen_ai.request.id)'
    ),
    "Freezes": (f'{{name = "{names.FREEZE_SPAN}" && {_SERVICE}}} | select(span.vllm.freeze.text)'),
    "Crashes": f'{{name = "{names.CRASH_SPAN}" && {_SERVICE}}} | select(span.vllm.crash.text)',
}
