"""With `auto`, vLLM chooses its frontend. The traces behind the Rust one are tested in `rust/`."""

import pytest

from tests.deployments.support import isolated, serve


@pytest.mark.parametrize(("activation", "frontend"), [(None, "rust"), ("launcher", "python")])
@isolated()
def test_auto_keeps_to_python_only_while_tracing_is_on(tmp_path, activation, frontend):
    with serve(tmp_path, activation=activation, env={"VLLM_USE_RUST_FRONTEND": "auto"}) as server:
        reply = server.complete("Count")
        assert reply.status == 200 and f"frontend={frontend} mode=auto" in server.log
        assert activation is None or server.trace(reply).usage == reply.usage
