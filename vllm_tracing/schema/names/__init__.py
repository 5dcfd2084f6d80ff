"""The names of spans, events and metrics, and the fixed lists of values, with their meanings.

Attributes are declared by the structs beside this package. All are a public contract: the reference
is generated from them, and a test fails on an exported name that is not declared.
"""

from vllm_tracing.schema.names.causes import *
from vllm_tracing.schema.names.core import *
from vllm_tracing.schema.names.engine import *
from vllm_tracing.schema.names.health import *
from vllm_tracing.schema.names.metric import *
from vllm_tracing.schema.names.request import *

METRICS = tuple(value for value in list(globals().values()) if isinstance(value, Metric))
