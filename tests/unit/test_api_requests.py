"""Each API's requests become one ChatRequest, faithfully."""

import base64
import io
import json
import logging

import pytest
from PIL import Image

from kvstore_client.api import chat_completions, completions, errors
from kvstore_client.api.bodies import parse_body
from kvstore_client.api.media import MediaLoader
from kvstore_client.api.messages import request as messages
from kvstore_client.api.responses import request as responses
from kvstore_client.chat.events import ErrorKind, RequestError
from kvstore_client.chat.request import Message, Thinking, Tool, ToolCall, ToolChoice, ToolReference
from kvstore_client.models.options import Media, SamplingOptions

HELLO = {"role": "user", "content": "Hello."}
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}


def _png():
    file = io.BytesIO()
    Image.new("RGB", (3, 2)).save(file, "PNG")
    return file.getvalue()


IMAGE = Media("image", _png())
IMAGE_BASE64 = base64.b64encode(IMAGE.data).decode()
IMAGE_URL = f"data:image/png;base64,{IMAGE_BASE64}"


def chat(tenant=None, **fields):
    body = parse_body(chat_completions.ChatBody, json.dumps({"messages": [HELLO]} | fields).encode())
    return chat_completions.to_chat_request(body, tenant, MediaLoader())


def completion(tenant=None, **fields):
    body = parse_body(completions.CompletionBody, json.dumps({"prompt": "Hello."} | fields).encode())
    return completions.to_chat_request(body, tenant)


def message(tenant=None, **fields):
    body = parse_body(messages.MessagesBody, json.dumps({"messages": [HELLO]} | fields).encode())
    return messages.to_chat_request(body, tenant, MediaLoader())


def response(tenant=None, **fields):
    body = parse_body(responses.ResponsesBody, json.dumps({"input": "Hello."} | fields).encode())
    return responses.translate(body, tenant, MediaLoader()).request


every_api = pytest.mark.parametrize("api", [chat, completion, message, response])


def assert_invalid(words, api, **fields):
    with pytest.raises(RequestError, match=words) as caught:
        api(**fields)
    assert caught.value.kind is ErrorKind.INVALID


@pytest.fixture
def warnings(caplog, monkeypatch):
    monkeypatch.setattr(errors, "_warned", set())
    monkeypatch.setattr(errors.log, "propagate", True)
    caplog.set_level(logging.WARNING)
    return caplog


@every_api
def test_the_stock_servers_fields_are_passed_on(api):
    sampling = {"temperature": 0.5, "top_p": 0.9, "top_k": 7, "min_p": 0.1, "seed": 3, "typical_p": 0.8, "p_less": True}
    sampling |= {"top_n_sigma": 1.5, "xtc_probability": 0.3, "xtc_threshold": 0.2}
    for name in ("repetition", "presence", "frequency"):
        sampling |= {f"{name}_penalty": 1.1, f"{name}_context_size": 9}
    diffusion = {"max_denoising_steps": 4, "diffusion_sampler": "entropy-bound", "threshold": 0.5}
    request = api(
        **sampling,
        **diffusion,
        logit_bias={"5": -2},
        model="m",
        adapter_path="a",
        draft_model="d",
        num_draft_tokens=256,
        chat_template_kwargs={"style": None},
        role_mapping={"user": "U: "},
        tool_parser="json_tools",
        thinking_budget=6,
        thinking_start_token="<a>",
        thinking_end_token="</a>",
        max_pixels=100,
        resize_shape=[28],
        max_tokens=5,
        stop="END",
    )
    assert request.sampling == SamplingOptions(**sampling, logit_bias={5: -2.0}, diffusion=diffusion)
    assert (request.model, request.adapter, request.draft_model, request.num_draft_tokens) == ("m", "a", "d", 256)
    assert (request.template_arguments, request.role_mapping) == ({"style": None}, {"user": "U: "})
    assert request.thinking == Thinking(None, None, 6, "<a>", "</a>")
    assert request.media_options == {"max_pixels": 100, "resize_shape": (28, 28)}
    assert (request.max_tokens, request.stop, request.tool_parser) == (5, ("END",), "json_tools")
    assert api(adapters="b").adapter == "b"


@every_api
def test_a_null_is_an_absent_field_but_turns_the_draft_off(api):
    names = ("model", "temperature", "max_tokens", "stop", "stream", "tools", "tool_choice", "n", "cache_salt")
    assert api(**dict.fromkeys(names)) == api()
    assert (api().draft_model, api(draft_model=None).draft_model) == (None, "")


@every_api
@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"repetition_context_size": 10**30}, "repetition_context_size"),
        ({"num_draft_tokens": 257}, "num_draft_tokens"),
        ({"n": 2}, "n must be 1"),
        ({"xtc_probability": 0.5, "xtc_threshold": 0.6}, "xtc_threshold must be at most 0.5"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": "inf"}, "temperature"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"logit_bias": {"-1": 1}}, "logit_bias"),
        ({"stop": [1]}, "stop"),
        ({"min_pixels": 9, "max_pixels": 8}, "min_pixels"),
        ({"cache_salt": "\ud800"}, "cache_salt"),
        ({"cache_salt": "a\nb"}, "cache_salt"),
        ({"cache_salt": ""}, "cache_salt"),
        ({"cache_salt": "s" * 4096, "tenant": "t"}, "4096"),
        ({"response_format": {"type": "json_schema"}}, "needs a schema"),
        ({"continuation": {"id": "x"}}, "mlx_vlm.server"),
    ],
)
def test_a_value_out_of_range_is_refused_by_name(api, fields, words):
    assert_invalid(words, api, **fields)


@every_api
def test_one_salt_rule(api):
    salts = [api().salt, api("t").salt, api(cache_salt="s").salt, api("t", cache_salt="s").salt]
    assert salts == [None, "t", "s", "t\ns"]


@pytest.mark.parametrize(
    ("api", "fields", "thinking"),
    [
        (chat, {"reasoning_effort": "High"}, Thinking(True, "high")),
        (chat, {"reasoning_effort": "none"}, Thinking(False, "none")),
        (chat, {"reasoning": False}, Thinking(False)),
        (chat, {"reasoning_effort": "low", "enable_thinking": False}, Thinking(False, "low")),
        (chat, {"chat_template_kwargs": {"enable_thinking": True}}, Thinking(True)),
        (response, {"reasoning": {"effort": "low", "summary": "auto"}}, Thinking(True, "low")),
        (response, {"reasoning": {"summary": "auto"}}, Thinking(True)),
        (message, {"thinking": {"type": "adaptive"}, "output_config": {"effort": "max"}}, Thinking(True, "max")),
        (message, {"thinking": {"type": "enabled", "budget_tokens": 9}}, Thinking(True, None, 9)),
        (message, {"thinking": {"type": "disabled"}}, Thinking(False)),
    ],
)
def test_thinking(api, fields, thinking):
    assert api(**fields).thinking == thinking


def test_formats():
    flat = {"type": "json_schema", "schema": SCHEMA}
    assert chat(response_format={"type": "json_schema", "json_schema": {"schema": SCHEMA}}).response_schema == SCHEMA
    assert message(output_config={"format": flat}).response_schema == SCHEMA
    assert response(text={"format": flat}).response_schema == SCHEMA
    assert chat(response_format={"type": "json_object"}).response_schema == "json_object"
    assert response(text={"format": {"type": "text"}}).response_schema is None


def test_only_a_response_has_no_limit_by_default():
    assert (chat().max_tokens, response().max_tokens, response(max_output_tokens=3).max_tokens) == (None, -1, 3)
    assert chat(max_tokens=9, max_completion_tokens=4).max_tokens == 4


def test_a_completions_prompt_and_logprobs():
    prompts = [completion(prompt=each).prompt for each in ("12", ["a"], [1, 2], [[1, 2]])]
    assert prompts == ["12", "a", (1, 2), (1, 2)]
    assert [completion(logprobs=each).top_logprobs for each in (None, False, True, 0, 1)] == [None, None, 0, 0, 1]
    assert (chat(logprobs=True, top_logprobs=-1).top_logprobs, chat(top_logprobs=3).top_logprobs) == (0, 3)
    assert_invalid("one prompt", completion, prompt=["a", "b"])


TOOL = Tool("read", "Reads.", SCHEMA)
FUNCTION = {"name": "read", "description": "Reads.", "parameters": SCHEMA}
CHAT_TOOL = {"type": "function", "function": FUNCTION}
MESSAGES_TOOL = {"name": "read", "description": "Reads.", "input_schema": SCHEMA}
RESPONSES_TOOL = {"type": "function", **FUNCTION}
CONVERSATION = (
    Message("system", ("Be brief.",)),
    Message("user", ("Look:", IMAGE)),
    Message("assistant", ("Reading.",), "Hm.", (ToolCall("a", "read", '{"path":"é"}'), ToolCall("b", "read", "{}"))),
    Message("tool", ("One.",), tool_call_id="a"),
    Message("tool", ("Two:", IMAGE), tool_call_id="b"),
    Message("user", ("Go on.",)),
    Message("system", ("Plan first.",)),
)


def test_one_conversation_on_three_apis():
    def with_image(text, image):
        return [{"type": "text", "text": text}, image]

    first, later = {"role": "system", "content": "Be brief."}, {"role": "system", "content": "Plan first."}
    go_on = {"role": "user", "content": "Go on."}
    image = {"type": "image_url", "image_url": {"url": IMAGE_URL}}
    calls = [
        {"id": "a", "type": "function", "function": {"name": "read", "arguments": '{"path":"é"}'}},
        {"id": "b", "type": "function", "function": {"name": "read", "arguments": {}}},
    ]
    as_chat = [
        first,
        {"role": "user", "content": with_image("Look:", image)},
        {"role": "assistant", "content": "Reading.", "reasoning": "Hm.", "tool_calls": calls, "refusal": None},
        {"role": "tool", "tool_call_id": "a", "content": "One."},
        {"role": "tool", "tool_call_id": "b", "content": with_image("Two:", image)},
    ]
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": IMAGE_BASE64}}
    said = [{"type": "thinking", "thinking": "Hm.", "signature": "x"}, {"type": "text", "text": "Reading."}]
    uses = [
        {"type": "tool_use", "id": "a", "name": "read", "input": {"path": "é"}},
        {"type": "tool_use", "id": "b", "name": "read", "input": {}},
    ]
    results = [
        {"type": "tool_result", "tool_use_id": "a", "content": "One."},
        {"type": "tool_result", "tool_use_id": "b", "content": with_image("Two:", image)},
        {"type": "text", "text": "Go on.", "cache_control": {"type": "ephemeral"}},
    ]
    as_blocks = [
        {"role": "user", "content": with_image("Look:", image)},
        {"role": "assistant", "content": said},
        {"role": "assistant", "content": uses},
        {"role": "user", "content": results},
    ]
    image = {"type": "input_image", "image_url": IMAGE_URL}
    as_items = [
        {"role": "user", "content": with_image("Look:", image)},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}], "content": None},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Reading."}]},
        {"type": "function_call", "call_id": "a", "name": "read", "arguments": '{"path":"é"}'},
        {"type": "function_call", "call_id": "b", "name": "read", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "a", "output": "One."},
        {"type": "function_call_output", "call_id": "b", "output": with_image("Two:", image)},
    ]
    for request in (
        chat(messages=[*as_chat, go_on, later], tools=[CHAT_TOOL]),
        message(system="Be brief.", messages=[*as_blocks, later], tools=[MESSAGES_TOOL]),
        response(instructions="Be brief.", input=[*as_items, go_on, later], tools=[RESPONSES_TOOL]),
    ):
        assert (request.messages, request.tools, request.continues_last_message) == (CONVERSATION, (TOOL,), False)


@pytest.mark.parametrize(
    ("api", "tool", "required", "named"),
    [
        (chat, CHAT_TOOL, "required", {"type": "function", "function": {"name": "read"}}),
        (
            chat,
            CHAT_TOOL,
            "required",
            {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [CHAT_TOOL]}},
        ),
        (message, MESSAGES_TOOL, {"type": "any"}, {"type": "tool", "name": "read"}),
        (response, RESPONSES_TOOL, "required", {"type": "function", "name": "read"}),
        (
            response,
            RESPONSES_TOOL,
            "required",
            {"type": "allowed_tools", "mode": "required", "tools": [RESPONSES_TOOL]},
        ),
    ],
)
def test_a_choice_of_tools_leaves_the_tools_alone(api, tool, required, named):
    requests = [api(tools=[tool], tool_choice=choice) for choice in ("none", required, named)]
    assert [(each.tool_choice, each.allowed_tools, each.tools) for each in requests] == [
        (ToolChoice.NONE, None, (TOOL,)),
        (ToolChoice.REQUIRED, None, (TOOL,)),
        (ToolChoice.REQUIRED, ("read",), (TOOL,)),
    ]
    assert_invalid("not among the tools", api, tool_choice=named)
    assert_invalid("no tool", api, tool_choice=required)


def test_parallel_calls_can_be_turned_off():
    choice = {"type": "auto", "disable_parallel_tool_use": True}
    requests = [
        chat(),
        chat(parallel_tool_calls=False),
        response(parallel_tool_calls=False),
        message(tool_choice=choice),
    ]
    assert [each.parallel_tool_calls for each in requests] == [True, False, False, False]


def test_video_audio_and_a_messages_other_keys():
    sound = b"RIFF" * 12
    content = [
        {"type": "video_url", "video_url": "data:video/mp4;base64,AAAA"},
        {"type": "input_audio", "input_audio": {"data": base64.b64encode(sound).decode(), "format": "wav"}},
    ]
    (sent,) = chat(messages=[{"role": "user", "content": content, "mood": "calm"}]).messages
    assert sent == Message("user", (Media("video", b"\0\0\0"), Media("audio", sound)), extra={"mood": "calm"})


def test_transient_context_and_excerpts_of_absent_results():
    entries = [{"tool_call_id": "kept", "text": "Visible."}, {"tool_call_id": "gone", "text": "é" * 900}]
    history = [{"role": "system", "content": "S"}, {"role": "tool", "tool_call_id": "kept", "content": "R"}]
    request = chat(
        messages=history, transient_context="Now.", tool_result_context={"entries": entries, "max_bytes": 600}
    )
    _, excerpts, _, last = request.messages
    assert excerpts.content[0].endswith(":\n" + "é" * 225)
    assert last == Message("user", ("Now.",), is_transient=True)


def test_messages_defer_a_tool_until_it_is_referred_to():
    result = {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "tool_reference", "tool_name": "read"}]}
    deferred = MESSAGES_TOOL | {"defer_loading": True}
    request = message(messages=[{"role": "user", "content": [result]}], tools=[deferred])
    assert request.tools[0].is_deferred
    assert request.messages[0].content == (ToolReference("read"),)
    hosted_search = {"type": "tool_search_tool_regex_20251119", "name": "search"}
    assert message(tools=[deferred, hosted_search]).tools == (TOOL,)


def test_messages_go_on_from_a_last_turn_of_the_assistant():
    assert message(messages=[HELLO, {"role": "assistant", "content": "Well,"}]).continues_last_message


def test_responses_flatten_namespaces_and_custom_tools():
    patch = {
        "type": "custom",
        "name": "patch",
        "format": {"type": "grammar", "syntax": "lark", "definition": "start: X"},
    }
    space = {"type": "namespace", "name": "mcp__fs__", "description": "Files.", "tools": [RESPONSES_TOOL, patch]}
    items = [
        {"type": "function_call", "call_id": "a", "namespace": "mcp__fs__", "name": "read", "arguments": "{}"},
        {"type": "custom_tool_call", "call_id": "b", "namespace": "mcp__fs__", "name": "patch", "input": "x\n"},
        {"type": "custom_tool_call_output", "call_id": "b", "output": "Done."},
    ]
    request = response(input=items, tools=[space])
    read, patch = request.tools
    assert (read.name, read.description, patch.name) == ("mcp__fs__read", "Files.\n\nReads.", "mcp__fs__patch")
    assert ("start: X" in patch.description, patch.parameters["required"]) == (True, ["input"])
    assert request.messages[0].tool_calls == (
        ToolCall("a", read.name, "{}"),
        ToolCall("b", patch.name, '{"input":"x\\n"}'),
    )
    assert_invalid("both be named", response, tools=[space, RESPONSES_TOOL | {"name": "mcp__fs__read"}])


def test_responses_render_late_tools_where_they_come():
    def additional(name):
        return {"type": "additional_tools", "role": "developer", "tools": [RESPONSES_TOOL | {"name": name}]}

    found = {"type": "tool_search_output", "call_id": "s", "tools": [RESPONSES_TOOL | {"name": "found"}]}
    request = response(
        input=[{"role": "developer", "content": "D"}, additional("early"), HELLO, additional("late"), found]
    )
    assert [(tool.name, tool.is_deferred) for tool in request.tools] == [
        ("early", False),
        ("late", True),
        ("found", True),
    ]
    assert request.messages[2:] == (
        Message("developer", (ToolReference("late"),)),
        Message("tool", (ToolReference("found"),), tool_call_id="s"),
    )


def test_what_cannot_be_served_is_named_in_an_error():
    pdf = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": ""}}
    assert_invalid("document blocks", message, messages=[{"role": "user", "content": [pdf]}])
    assert_invalid("input_file", response, input=[{"role": "user", "content": [{"type": "input_file"}]}])
    assert_invalid("compaction", response, input=[{"type": "compaction", "encrypted_content": "x"}])
    assert_invalid("background", response, background=True)


def test_what_is_left_out_is_named_once_in_the_log(warnings):
    for _ in range(2):
        assert response(tools=[{"type": "web_search"}, {"type": "My secret."}, RESPONSES_TOOL]).tools == (TOOL,)
        message(context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]})
    assert warnings.messages == [
        "the tool type web_search is not supported, and is ignored",
        "the tool type (malformed) is not supported, and is ignored",
    ]


def test_an_agents_blocks_of_text_do_not_run_together():
    blocks = [{"type": "text", "text": text} for text in ("One.", "", "Two.")]
    assert message(system=blocks).messages[0].content == ("One.", "\n", "Two.")
    assert response(input=[{"role": "user", "content": blocks}]).messages[0].content == ("One.", "\n", "Two.")
    assert "".join(chat(messages=[{"role": "user", "content": blocks}]).messages[0].content) == "One.Two."


def test_text_that_was_cut_inside_a_character_is_taken():
    (message,) = chat(messages=[{"role": "user", "content": "\ude00 😀 \\ud83d \\\ud83d"}]).messages
    assert message.content == ("\ufffd 😀 \\ud83d \\\ufffd",)


def test_a_top_k_of_minus_one_turns_it_off():
    assert chat(top_k=-1).sampling.top_k == 0
