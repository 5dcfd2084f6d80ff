"""The strings that tie records of one request together, and how to take them apart."""

# A join key ties together the API side and the core's side of one engine request. It travels in
# the request's `trace_headers`, as one string of fixed-width fields:
#
#   origin | sampling decision | trace id | span id of llm_request | span id of llm_core
#
# The origin names the export process that the API side reports to. A request key is a join key
# without its last field, so all engine requests of one call share it.
JOIN_HEADER = "vllm-tracing"
ORIGIN, DECISION, TRACE_ID = slice(0, 8), 8, slice(9, 41)
REQUEST_SPAN_ID, CORE_SPAN_ID = slice(41, 57), slice(57, 73)
JOIN_KEY_LENGTH = 73
NO_ORIGIN, NO_SPAN = "-" * 8, "0" * 16
# The decisions. A request outside the ratio may still be kept, say for an error. One that its
# caller or `always_off` refused is never exported.
SAMPLED, OUTSIDE_RATIO, REFUSED_BY_CALLER = "1", "0", "x"

MAX_ID_LENGTH = 256
