import json

from vllm_tracing.probe.content.capture import HttpCapture

LIMIT = 16 << 10
CHAT = {"model": "m", "messages": [{"role": "user", "content": "Hi"}]}


def strict_json(text):
    def refuse(constant):
        raise ValueError(f"{constant} is not JSON")

    return None if text is None else json.loads(text.encode(), parse_constant=refuse)


def as_bytes(body):
    return body if isinstance(body, bytes) else json.dumps(body).encode()


def pieces(data, size):
    return [data[start : start + size] for start in range(0, len(data), size)]


def exchange(request, response=b"", *, limit=LIMIT, chunk=1 << 30):
    """The input and output messages, after checking that they are JSON within the limit."""
    capture = HttpCapture(limit)
    for piece in pieces(as_bytes(request), chunk):
        capture.request_chunk(piece)
    if isinstance(response, dict):
        capture.response_document(response)
    else:
        for piece in pieces(response, chunk):
            capture.stream_chunk(piece)
    result = capture.result()
    assert capture.result() == result
    assert all(len(text.encode()) <= limit for text in result if text)
    return [strict_json(text) for text in result]


def sse(*events, end=b"\n\n"):
    lines = [
        (f"event: {event['type']}\n" if "type" in event else "")
        + f"data: {json.dumps(event, ensure_ascii=False)}"
        for event in events
    ]
    return b"".join(line.encode() + end for line in lines)


def delta(index=0, finish=None, **fields):
    choice = {"index": index, "delta": fields, "finish_reason": finish}
    return {"object": "chat.completion.chunk", "choices": [choice]}


def text(content, kind="text"):
    return {"type": kind, "content": content}


def said(role, *parts):
    return {"role": role, "parts": [text(p) if isinstance(p, str) else p for p in parts]}


def answer(finish_reason, *parts):
    return {**said("assistant", *parts), "finish_reason": finish_reason}


def call(call_id, name, arguments):
    return {"type": "tool_call", "id": call_id, "name": name, "arguments": arguments}


def result(call_id, response):
    return {"type": "tool_call_response", "id": call_id, "response": response}
