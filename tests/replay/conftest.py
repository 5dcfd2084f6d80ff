from tests.tools.conftest import _plain_terminal, local_zone, tool  # noqa: F401
