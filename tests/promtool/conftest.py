import subprocess

import pytest
import yaml

from tests.dashboards.shipped import DIRECTORY
from tests.promtool import debian


@pytest.fixture(scope="session")
def promtool():
    program = debian.promtool()

    def run(*arguments):
        done = subprocess.run([program, *map(str, arguments)], capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run


@pytest.fixture
def evaluate(promtool, tmp_path):
    """Runs one promtool unit test, with the shipped rules, on Prometheus' own query engine."""

    def run(series, interval="1m", **checks):
        test = {"interval": interval, "input_series": series, **checks}
        file = tmp_path / "test.yaml"
        rules = [str(DIRECTORY / "alerts.yaml")]
        suite = {"rule_files": rules, "evaluation_interval": interval, "tests": [test]}
        file.write_text(yaml.safe_dump(suite))
        assert "SUCCESS" in promtool("test", "rules", file)

    return run


@pytest.fixture(params=["prometheus", "victoriametrics", "both"])
def identity(request):
    """A server's labels in each store. `both` is a Prometheus that promotes service.name."""

    def labels(service, instance):
        prometheus = {"job": f"shop/{service}", "instance": instance}
        victoria = {"service_name": service, "service_instance_id": instance}
        return {"prometheus": prometheus, "victoriametrics": victoria}.get(
            request.param, prometheus | victoria
        )

    return labels
