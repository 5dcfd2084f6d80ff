"""The notes that vLLM's processes take, and the export process reads.

Times are `time.monotonic_ns()`, which all processes of one host share. None means unknown.
An end record holds its start record, so that it stands on its own. Records are frozen, as one
may still wait to be sent: `msgspec.structs.replace` makes a changed copy.
"""

from typing import TYPE_CHECKING, Union

from vllm_tracing.schema.records.api import *
from vllm_tracing.schema.records.base import *
from vllm_tracing.schema.records.core import *
from vllm_tracing.schema.records.engine import *
from vllm_tracing.schema.records.keys import *
from vllm_tracing.schema.records.process import *

if TYPE_CHECKING:
    Record = Message
else:  # The commands are messages too, but are defined later.
    Record = Union[tuple(Message.__subclasses__())]  # noqa: UP007
