import types

import pytest

from tests.content.support import LIMIT, call, exchange, result, said, strict_json, text
from vllm_tracing.probe.content import capture
from vllm_tracing.schema.messages import chat_messages, prompt_messages

DATA = "data:image/png;base64,U0VDUkVU"
URL = "https://example.invalid/SECRET"
WEATHER = call("c1", "weather", {"city": "Oslo"})


def test_chat_keeps_roles_reasoning_and_tools():
    function = {"name": "weather", "arguments": '{"city": "Oslo"}'}
    messages = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "<|im_start|>system"}]},
        {
            "role": "assistant",
            "content": None,
            "reasoning": "Look it up.",
            "tool_calls": [{"id": "c1", "type": "function", "function": function}],
        },
        {"role": "tool", "tool_call_id": "c1", "content": "Snow"},
    ]
    assert exchange({"messages": messages}, chunk=7)[0] == [
        said("developer", "Be brief."),
        said("user", "<|im_start|>system"),
        said("assistant", text("Look it up.", "reasoning"), WEATHER),
        said("tool", result("c1", "Snow")),
    ]


def test_responses_items():
    items = [
        {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Oslo?"}]},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]},
        {"type": "function_call", "id": "fc", "call_id": "c1", "name": "weather"}
        | {"arguments": '{"city":"Oslo"}'},
        {"type": "function_call_output", "call_id": "c1", "output": "Snow"},
        {"type": "item_reference", "id": "msg_1"},
    ]
    assert exchange({"instructions": "Be brief.", "input": items})[0] == [
        said("system", "Be brief."),
        said("user", "Oslo?"),
        said("assistant", text("Hm.", "reasoning")),
        said("assistant", WEATHER),
        said("tool", result("c1", "Snow")),
    ]


def test_anthropic_blocks():
    image = {"type": "image", "source": {"type": "base64", "data": DATA}}
    use = {"type": "tool_use", "id": "c1", "name": "weather", "input": {"city": "Oslo"}}
    returned = [{"type": "text", "text": "Snow"}, image]
    body = {
        "system": [{"type": "text", "text": "Be brief."}],
        "messages": [
            {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm."}, use]},
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": "c1", "content": returned}],
            },
        ],
    }
    assert exchange(body)[0] == [
        said("system", "Be brief."),
        said("assistant", text("Hm.", "reasoning"), WEATHER),
        said("user", result("c1", "Snow"), {"type": "image"}),
    ]


@pytest.mark.parametrize(
    "body",
    [
        {"prompt": ["a", "b"]},
        {"input": ["a", "b"]},
        {"query": "a", "documents": ["b"]},
        {"text_1": "a", "text_2": "b"},
        {"messages": [[{"role": "user", "content": "a"}], [{"role": "user", "content": "b"}]]},
    ],
)
def test_each_prompt_is_a_user_message(body):
    assert exchange(body)[0] == [said("user", "a"), said("user", "b")]


@pytest.mark.parametrize(
    "part, kind",
    [
        ({"type": "image_url", "image_url": {"url": DATA}}, "image"),
        ({"type": "input_image", "image_url": URL}, "image"),
        ({"image_url": URL}, "image"),
        ({"type": "image_embeds", "image_embeds": DATA}, "image"),
        ({"type": "input_audio", "input_audio": {"data": DATA}}, "audio"),
        ({"audio_url": URL}, "audio"),
        ({"type": "video_url", "video_url": {"url": URL}}, "video"),
        ({"type": "input_file", "file_data": DATA}, "document"),
        ({"type": "prompt_embeds", "data": DATA}, "embeddings"),
        ({"type": "hologram", "url": URL, "content": DATA}, "other"),
    ],
)
@pytest.mark.parametrize("role", ["user", "tool"])
def test_media_is_named_and_not_copied(part, kind, role):
    (message,) = exchange({"messages": [{"role": role, "content": [part]}]})[0]
    assert message["parts"][-1] == {"type": kind}
    assert DATA not in str(message) and URL not in str(message)


@pytest.mark.parametrize(
    "body",
    [
        {"prompt": [1, 2, 3]},
        {"input": [[1, 2], [3]]},
        {"token_ids": [1, 2]},
        {"prompt_embeds": DATA},
        {"something": "else"},
        b'--boundary\r\nContent-Disposition: form-data; name="prompt"\r\n\r\n{"prompt": "a"}',
        b'{"prompt": "cut o',
        b'{"prompt": "\xff"}',
        b'{"prompt":' + b"[" * 100_000,
        b"",
    ],
    ids=lambda body: str(body)[:30],
)
def test_no_input_from_token_ids_or_unknown_bodies(body):
    assert exchange(body, chunk=1000) == [None, None]


def test_a_byte_order_mark_and_leading_space_are_accepted():
    for chunk in (1, 100):
        assert exchange(b'\xef\xbb\xbf \n{"prompt": "a"}', chunk=chunk)[0] == [said("user", "a")]


def test_a_body_too_large_to_parse_is_left_alone():
    assert exchange({"prompt": "a" * capture.MAX_JSON_BODY}, chunk=1 << 16) == [None, None]


@pytest.mark.parametrize("arguments", ["{broken", '{"a": NaN}', "[1]", ""])
def test_arguments_that_are_no_json_object_stay_text(arguments):
    calls = [{"id": "c1", "function": {"name": "f", "arguments": arguments}}]
    captured = exchange({"messages": [{"role": "assistant", "tool_calls": calls}]})[0]
    assert captured == [said("assistant", call("c1", "f", arguments))]


def test_offline_chat_takes_objects_and_consumes_nothing():
    class Picture:
        def __repr__(self):
            return "SECRET"

        def __bool__(self):
            raise AssertionError("a tensor has no truth value")

    lazy = iter([{"type": "text", "text": "for vLLM"}])
    pictures = [{"type": "image_pil", "image_pil": Picture()}, {"image_embeds": Picture()}]
    function = types.SimpleNamespace(name="weather", arguments={"city": "Oslo"})
    calls = [types.SimpleNamespace(id="c1", function=function)]
    messages = [
        {"role": "user", "content": ["Look:", *pictures]},
        types.SimpleNamespace(role="assistant", content=None, tool_calls=calls),
        {"role": "user", "content": lazy},
    ]
    assert strict_json(chat_messages(messages, LIMIT)) == [
        said("user", "Look:", {"type": "image"}, {"type": "image"}),
        said("assistant", WEATHER),
        said("user", {"type": "other"}),
    ]
    assert len(list(lazy)) == 1


def test_half_a_surrogate_pair_is_replaced():
    assert strict_json(prompt_messages("a\ud83d", LIMIT)) == [said("user", "a?")]
