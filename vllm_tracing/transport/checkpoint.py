"""Keeps a server that `vllm snapshot create` started from connecting until it is restored.

CRIU refuses to save a process with a stream socket whose peer is outside its process tree, as the
export process is. vLLM's snapshot server waits for a release file, which appears after a restore.
"""

import os
import sys

from vllm_tracing.schema import settings

_RELEASE_FILE = settings.INTERNAL_PREFIX + "SNAPSHOT_RELEASE_FILE"
_SERVER_MODULE, _OPTION = "vllm.snapshot.server", "--release-file"


def release_file() -> str | None:
    """The file that this process must wait for, if any. Its cores inherit the answer."""
    words = sys.orig_argv
    if _SERVER_MODULE in words and _OPTION in words[:-1]:
        os.environ[_RELEASE_FILE] = os.path.abspath(words[words.index(_OPTION) + 1])
    return os.environ.get(_RELEASE_FILE)
