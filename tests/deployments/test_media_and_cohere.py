"""A vision model's real processor, and the Cohere API, which needs a package of its own.

The forward pass is simulated.
"""

import contextlib
import http.server
import io
import threading
import time

import pytest

from tests.deployments.support import side_directory
from tests.journeys.test_shape import MESSAGES, check_finish_reason_and_first_chunk
from tests.journeys.traffic import new_id
from tests.support.server import Server

VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
COHERE = "/cohere/v2/chat"
DELAY = 1.0


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    side = side_directory("--no-deps", "cohere", "fastavro", "num2words")
    env = {"PYTHONPATH": str(side), "VLLM_ENABLE_COHERE_API": "1"}
    args = ("--max-model-len", "4096", "--limit-mm-per-prompt", '{"image": 2}')
    with Server(tmp_path_factory.mktemp("vision"), *args, model=VISION_MODEL, env=env) as server:
        yield server
        server.assert_no_state_left()
        assert server.warnings() == []


@contextlib.contextmanager
def image_host():
    """Serves an image at any path, after DELAY if the path says `slow`."""
    from PIL import Image

    image = io.BytesIO()
    Image.new("RGB", (64, 64), "red").save(image, "PNG")

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            time.sleep(DELAY if "slow" in self.path else 0)
            self.send_response(404 if "missing" in self.path else 200)
            self.send_header("content-length", str(len(image.getvalue())))
            self.end_headers()
            self.wfile.write(image.getvalue())

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as host:
        threading.Thread(target=host.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{host.server_port}"
        host.shutdown()


def ask_about(server, *urls):
    images = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return server.chat([{"role": "user", "content": [*images, {"type": "text", "text": "What?"}]}])


def test_a_slow_image_host_is_told_from_the_template_and_the_processor(server):
    marker = new_id()
    with image_host() as host:
        quick = server.trace(ask_about(server, f"{host}/{marker}")).attributes
        slow = server.trace(ask_about(server, f"{host}/slow/{marker}", f"{host}/other")).attributes
    assert (quick["vllm.request.images"], slow["vllm.request.images"]) == (1, 2)
    assert quick["vllm.preprocess.media"] > 0
    assert quick["vllm.media.fetch_time"] < DELAY / 2
    blocked = slow.get("vllm.api.blocked.time", 0)
    assert DELAY - blocked <= slow["vllm.media.fetch_time"] <= slow["vllm.preprocess.render"]
    assert slow["vllm.preprocess.render"] - slow["vllm.media.fetch_time"] < DELAY / 2
    assert marker.encode() not in server.receiver.raw


def test_an_image_that_is_not_there_is_a_refusal_of_media(server):
    with image_host() as host:
        reply = ask_about(server, f"{host}/missing")
    assert 400 <= reply.status < 500
    assert server.trace(reply).attributes["vllm.refusal.kind"] == "media", reply.text


@pytest.mark.parametrize("stream", [False, True])
def test_cohere_gives_its_own_finish_reason_and_first_chunk(server, stream):
    body = {"messages": MESSAGES, "max_tokens": 20}
    check_finish_reason_and_first_chunk(server, COHERE, body, "MAX_TOKENS", stream)


def test_an_error_inside_a_cohere_stream_is_no_success(server):
    response_format = {"type": "json_object", "json_schema": {"type": "nonsense"}}
    body = {"model": server.model, "messages": MESSAGES, "response_format": response_format}
    reply = server.post(COHERE, {**body, "stream": True})
    assert reply.status == 200 and '"ERROR"' in reply.text
    assert server.trace(reply).attributes["vllm.outcome"] == "validation_error"
