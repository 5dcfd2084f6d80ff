"""One server with four tensor-parallel ranks. Its steps are long beside a busy host's jitter."""

import pytest

from tests.workers.stage import StallingServer


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    env = {"TRACE_VLLM_TENANT": "header:x-tenant"}
    with StallingServer(tmp_path_factory.mktemp("ranks"), 4, env=env) as server:
        server.warm_up()
        yield server
