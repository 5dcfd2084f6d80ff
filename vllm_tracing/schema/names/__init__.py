"""Every span, event, attribute and metric name that we export, with its meaning.

These are a public contract. The reference page is generated from here, and a test fails on an
exported name that is missing here.
"""

from vllm_tracing.schema.names.causes import *
from vllm_tracing.schema.names.core import *
from vllm_tracing.schema.names.engine import *
from vllm_tracing.schema.names.health import *
from vllm_tracing.schema.names.metric import *
from vllm_tracing.schema.names.request import *

METRICS = tuple(value for value in list(globals().values()) if isinstance(value, Metric))
