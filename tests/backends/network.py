"""Runs programs, in a namespace with only loopback where Phoenix would bind every interface."""

import json
import os
import signal
import subprocess
import time
from contextlib import contextmanager, suppress
from urllib.parse import urlencode

from tests.backends.programs import from_host
from tests.promtool.debian import run


def eventually(probe, what, timeout=60):
    deadline = time.monotonic() + timeout
    while not (found := probe()):
        assert time.monotonic() < deadline, f"after {timeout} s, still waiting for {what}"
        time.sleep(1)
    return found


class Network:
    """The host's own, unless `enter` is a command that enters another."""

    def __init__(self, directory, enter=()):
        self.directory = directory
        # setpriv ends each program even if pytest is killed.
        self._enter = [*enter, from_host("setpriv"), "--pdeathsig=TERM"]

    def run(self, *command, environment=(), timeout=60):
        return run(*self._enter, *command, env=os.environ | dict(environment), timeout=timeout)

    def _curl(self, url, *options):
        curl = [from_host("curl"), "--silent", "--show-error", "--globoff", "--noproxy", "*"]
        return self.run(*curl, *options, url)

    def get(self, url, **parameters):
        return self._curl(f"{url}?{urlencode(parameters)}", "--fail-with-body")

    def get_json(self, url, **parameters):
        return json.loads(self.get(url, **parameters))

    def post_json(self, url, body):
        options = ["--fail-with-body", "-HContent-Type: application/json", "-d", json.dumps(body)]
        return json.loads(self._curl(url, *options))

    @contextmanager
    def serve(self, name, *command, ready, environment=()):
        """Runs a server for the length of the block, once the URL `ready` answers."""
        log = self.directory / f"{name}.log"
        with log.open("w") as output:
            process = subprocess.Popen(
                [*self._enter, *map(str, command)],
                env=os.environ | dict(environment),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

        def answers():
            assert process.poll() is None, f"{name} exited:\n{log.read_text()[-4000:]}"
            with suppress(RuntimeError):
                self._curl(ready)
                return True

        try:
            eventually(answers, f"{name} to start; see {log}", timeout=600)
            yield log
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


@contextmanager
def private_network(logs):
    script = f"{from_host('ip')} link set lo up && echo up && exec cat"
    command = [from_host("unshare"), "--map-root-user", "--net", "sh", "-c", script]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == b"up\n", "this host allows no user namespace"
        enter = [from_host("nsenter"), f"--target={holder.pid}", "--user", "--net"]
        yield Network(logs, [*enter, "--preserve-credentials"])
