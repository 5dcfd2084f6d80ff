"""Whatever goes in, valid JSON within the limit comes out, and it tells no lie."""

import json

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.content.support import CHAT, answer, delta, exchange, said, sse, strict_json
from vllm_tracing.schema.messages import chat_messages, output_messages, prompt_messages

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=100)
limits = st.integers(256, 3000)
chunks = st.integers(1, 500)
texts = st.builds(lambda text, times: text * times, st.text(min_size=1), st.integers(1, 60))

KEYS = """messages role content type text prompt input system instructions tool_calls function
arguments name id call_id output choices delta message index finish_reason item output_index
reasoning summary response status content_block partial_json stop_reason documents""".split()
WORDS = """user assistant tool text tool_use tool_result reasoning function_call image_url
function_call_output message response.output_text.delta response.output_item.added
response.completed content_block_start content_block_delta message_delta""".split()
values = st.recursive(
    st.none() | st.integers(-1, 3) | st.floats() | st.sampled_from(WORDS) | texts,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.sampled_from(KEYS), inner),
    max_leaves=25,
)
objects = st.dictionaries(st.sampled_from(KEYS), values, max_size=6)
messages = st.fixed_dictionaries({"role": st.sampled_from(WORDS[:3]), "content": values})


def assert_start_of(message, original):
    (part,) = message["parts"]
    shown = part["content"]
    assert shown == original or (shown.endswith("…") and original.startswith(shown[:-1]))


@seeded
@given(st.lists(messages | objects), objects, st.lists(objects, max_size=6), limits, chunks)
def test_fields_of_any_type_give_well_formed_messages(chat, body, events, limit, chunk):
    for response in ({"object": "chat.completion", **body}, b"data: {}\n\n" + sse(*events)):
        inputs, outputs = exchange({**body, "messages": chat}, response, limit=limit, chunk=chunk)
        for message in (inputs or []) + (outputs or []):
            assert message["role"] and all(part["type"] for part in message["parts"])
        assert all(message["finish_reason"] for message in outputs or [])


@seeded
@given(st.lists(texts, min_size=1, max_size=40), limits)
def test_a_conversation_keeps_its_latest_messages(contents, limit):
    chat = [{"role": f"r{n}", "content": content} for n, content in enumerate(contents)]
    encoded = chat_messages(chat, limit)
    kept = strict_json(encoded)
    assert len(encoded.encode()) <= limit
    assert kept[0].get("omitted_messages", 0) == len(chat) - len(kept)
    for message, original in zip(kept, chat[-len(kept) :], strict=True):
        assert message["role"] == original["role"]
        assert_start_of(message, original["content"])
    whole = [said(message["role"], message["content"]) for message in chat]
    if len(json.dumps(whole, ensure_ascii=False, separators=(",", ":")).encode()) <= limit:
        assert kept == whole
    else:
        assert len(encoded.encode()) > 0.9 * limit - 130


@seeded
@given(st.lists(st.tuples(st.integers(0, 3), texts), min_size=1), st.integers(512, 3000), chunks)
def test_a_stream_keeps_the_start_of_every_choice(deltas, limit, chunk):
    full = {}
    for index, content in deltas:
        full[index] = full.get(index, "") + content
    events = [delta(index, content=content) for index, content in deltas]
    events += [delta(index, finish="length") for index in full]
    outputs = exchange(CHAT, sse(*events), limit=limit, chunk=chunk)[1]
    for message, index in zip(outputs, sorted(full), strict=True):
        assert message["finish_reason"] == "length"
        assert_start_of(message, full[index])


def test_a_long_system_prompt_gives_way_to_the_question():
    chat = [{"role": "system", "content": "rule " * 9000}, {"role": "user", "content": "q" * 600}]
    system, user = json.loads(chat_messages(chat, 1024))
    assert user == said("user", "q" * 600)
    assert system["parts"][0]["content"].startswith("rule " * 40)


def test_a_long_last_message_leaves_the_others_recognisable():
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "q" * 9000}]
    system, user = json.loads(chat_messages(chat, 1024))
    assert system == said("system", "Be brief.")
    assert user["parts"][0]["content"].startswith("q" * 800)


def test_a_short_choice_is_whole_beside_a_long_one():
    long, short = json.loads(output_messages([("é" * 9000, "length"), ("Yes", "stop")], 1024))
    assert short == answer("stop", "Yes")
    assert long["parts"][0]["content"].startswith("é" * 400)


def test_more_choices_or_parts_than_fit_are_left_out():
    choices = json.loads(output_messages([("word", "stop")] * 500, 1024))
    assert len(choices) > 5 and choices[0]["omitted_messages"] == 500 - len(choices)
    encoded = chat_messages([{"role": "user", "content": [{"image_url": "u"}] * 500}], 256)
    assert len(encoded) <= 256 and json.loads(encoded)[0]["parts"][5] == {"type": "image"}


def test_cut_tool_arguments_become_text():
    function = {"name": "write", "arguments": json.dumps({"body": "x" * 5000})}
    chat = [{"role": "assistant", "tool_calls": [{"id": "c1", "function": function}]}]
    (part,) = json.loads(chat_messages(chat, 256))[0]["parts"]
    assert part["name"] == "write" and part["arguments"].startswith('{"body": "xxx')


def test_a_prompt_that_just_fits_is_whole():
    size = len(prompt_messages("x" * 300, 10_000))
    assert json.loads(prompt_messages("x" * 300, size)) == [said("user", "x" * 300)]
    assert "…" in prompt_messages("x" * 300, size - 1)
