"""Schemas, choices of tools and budgets, on a model that would rather write something else."""

import dataclasses
import gc
import json
import weakref

import mlx.core as mx
import numpy as np
import pytest

import scripted
import tiny
from kvstore.wire.errors import InvalidInput
from kvstore_client.chat.constraints import make_processors
from kvstore_client.chat.events import FinishReason
from kvstore_client.chat.prompts import prepare_prompt
from kvstore_client.chat.request import ChatRequest, Thinking, Tool, ToolChoice
from kvstore_client.models.mlx_lm import MlxLmChatModel
from scripted_chats import CLOCK, WRITE, OtherTemplate, chat_model, generate, user

each_format = pytest.mark.parametrize("template", ["qwen3.6", "qwen3-coder", "gemma4", "gpt-oss"])

SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"], "additionalProperties": False}
WRITING = ("write", {"path": "a\n<b>", "count": -2, "force": False, "mode": "append", "tags": ["x", "y"]})
TIMING = ("clock", {})


def asking(text="", calls=(), reasoning="Hm.", **fields):
    return ChatRequest(messages=(user(scripted.say(text, reasoning, calls)),), **{"tools": (WRITE, CLOCK)} | fields)


def answer_to(template, request):
    answer, _ = generate(template, request)
    assert answer.reasoning == ("" if template == "qwen3-coder" else "Hm.")
    assert answer.finished.reason in (FinishReason.END, FinishReason.TOOL_CALLS)
    return answer


def processors_for(request, model):
    prompt = prepare_prompt(request, model)
    return make_processors(request, model, prompt), prompt.tokens.tolist()


@each_format
def test_nothing_is_constrained_unless_asked(template):
    for request in (asking(), asking(tools=(), tool_choice=ToolChoice.NONE, parallel_tool_calls=False)):
        assert processors_for(request, chat_model(template))[0] == []


@each_format
def test_a_schema_holds_after_free_reasoning(template):
    assert list(json.loads(answer_to(template, asking("No JSON.", response_schema=SCHEMA, tools=())).text)) == ["n"]
    assert answer_to(template, asking('{"a": [1]}', response_schema="json_object")).text == '{"a": [1]}'
    assert answer_to(template, asking(calls=[TIMING], response_schema=SCHEMA)).parsed_calls == [TIMING]


@each_format
def test_a_required_call_is_made_and_a_willing_one_is_unchanged(template):
    forced = answer_to(template, asking("No.", tool_choice=ToolChoice.REQUIRED, allowed_tools=("write",)))
    ((name, arguments),) = forced.parsed_calls
    assert (name, type(arguments["path"]), type(arguments["count"]), forced.text) == ("write", str, int, "")
    willing = answer_to(template, asking(calls=[WRITING, TIMING], tool_choice=ToolChoice.REQUIRED))
    assert willing.parsed_calls == [WRITING, TIMING][: 1 if template == "gpt-oss" else 2]


@each_format
@pytest.mark.parametrize("fields", [{"tool_choice": ToolChoice.NONE}, {"allowed_tools": ("clock",)}])
def test_a_forbidden_tool_is_not_called(template, fields):
    answer = answer_to(template, asking(calls=[WRITING], **fields))
    assert {name for name, _ in answer.calls} <= set(fields.get("allowed_tools", ())) and "write" not in answer.text
    assert answer_to(template, asking("Free <b>text</b>.", **fields)).text == "Free <b>text</b>."


@each_format
def test_without_parallel_calls_the_reply_ends_after_one(template):
    request = asking(calls=[TIMING, WRITING], parallel_tool_calls=False)
    alone, _ = generate(template, asking(calls=[TIMING]))
    assert answer_to(template, request) == alone


@pytest.mark.parametrize("template", ["qwen3.6", "gemma4", "gpt-oss"])
@pytest.mark.parametrize("schema", [None, "json_object"])
def test_reasoning_is_ended_at_its_budget(template, schema):
    request = asking("{}", reasoning="one two three four five six", thinking=Thinking(budget=3), response_schema=schema)
    answer, _ = generate(template, request)
    assert answer.reasoning.startswith("one two") and "four" not in answer.reasoning and answer.text == "{}"
    within, _ = generate(template, dataclasses.replace(request, thinking=Thinking(budget=16)))
    assert (within.reasoning, within.text) == ("one two three four five six", "{}")


def allowed_after(processor, tokens, model):
    return np.flatnonzero(np.isfinite(np.array(processor(mx.array(tokens), mx.zeros((1, model.vocabulary_size))))))


def test_a_processor_follows_tokens_that_are_taken_back():
    model = chat_model("qwen3.6")
    request = asking(response_schema=SCHEMA, tools=())
    (processor,), prompt = processors_for(request, model)
    whole = model.tokenizer.encode('Hm.</think>\n\n{"n": 12}<|im_end|>x')
    rejected = model.tokenizer.encode("Hm.</think>\n\nNot JSON")
    for reply in (whole[:5], whole, whole[:-2], whole[:1], rejected, whole[:6], [], whole[:-1], whole[:-3]):
        (fresh,), _ = processors_for(request, model)
        assert np.array_equal(*(allowed_after(each, prompt + reply, model) for each in (processor, fresh)))
    assert allowed_after(processor, prompt + whole[:-2], model).tolist() == [model.tokenizer.eos_token_id]


@pytest.mark.parametrize(
    ("name", "parser", "forced", "is_whole"),
    [
        ("qwen3", "json_tools", '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>', True),
        ("glm4_7", "glm47", "<tool_call>clock<", False),
    ],
)
def test_other_formats_are_held_to_the_tool_too(name, parser, forced, is_whole):
    model, choice = OtherTemplate(name), {"tool_choice": ToolChoice.REQUIRED, "allowed_tools": ("clock",)}
    (processor,), tokens = processors_for(asking(thinking=Thinking(False), tool_parser=parser, **choice), model)
    for token in model.tokenizer.encode(forced):
        allowed = allowed_after(processor, tokens, model)
        assert token in allowed and len(allowed) < 50
        tokens.append(token)
    assert len(allowed_after(processor, tokens, model)) == (1 if is_whole else model.vocabulary_size)


@each_format
def test_odd_names_and_nested_schemas_make_a_grammar(template):
    node = {"type": "object", "properties": {"next": {"$ref": "#/$defs/node"}, "any": {}}}
    properties = {'-a"b': {"$ref": "#/$defs/node"}, "n": {"anyOf": [{"type": "integer"}, {"type": "null"}]}}
    properties |= {"set": {"type": "array", "items": {"type": "string"}, "uniqueItems": True}}
    tool = Tool("a.b-c", "Odd.", {"type": "object", "properties": properties, "$defs": {"node": node}})
    call = (tool.name, {'-a"b': {"next": {"any": [1, {"k": "v"}]}}, "n": 4, "set": ["s"]})
    assert answer_to(template, asking(calls=[call], tools=(tool,), tool_choice=ToolChoice.REQUIRED)).parsed_calls == [
        call
    ]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"response_schema": {"type": "nonsense"}}, "schema cannot be enforced.*nonsense"),
        ({"response_schema": {"$ref": "#/$defs/missing"}}, "schema cannot be enforced"),
        ({"response_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "schema cannot be enforced"),
        ({"tool_choice": ToolChoice.REQUIRED, "tools": ()}, "no tool"),
        ({"allowed_tools": ("other",)}, "names other"),
    ],
)
def test_what_cannot_be_enforced_is_refused(fields, message):
    with pytest.raises(InvalidInput, match=message):
        processors_for(asking(**fields), chat_model("qwen3.6"))


def test_any_tokenizer_serves_and_its_model_is_not_kept_alive():
    model = MlxLmChatModel(tiny.tokenizer())
    (processor,), prompt = processors_for(ChatRequest(messages=(user("Hi"),), response_schema=SCHEMA), model)
    assert allowed_after(processor, prompt, model).tolist() == [ord("{")]
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None


@each_format
def test_a_call_is_forced_with_thinking_off_too(template):
    request = asking("No.", thinking=Thinking(is_enabled=False), tool_choice=ToolChoice.REQUIRED, tools=(CLOCK,))
    assert generate(template, request)[0].parsed_calls == [TIMING]


@pytest.mark.parametrize("link", [lambda to: {"$ref": to}, lambda to: {"allOf": [{"$ref": to}]}])
def test_a_long_chain_of_references_is_refused_before_it_can_overflow_the_stack(link):
    def chain(length):
        links = {str(number): link(f"#/$defs/{number + 1}") for number in range(length)}
        return {"$ref": "#/$defs/0", "$defs": links | {str(length): SCHEMA}}

    model = chat_model("qwen3.6")
    assert processors_for(asking(response_schema=chain(30)), model)[0]
    tool = Tool("deep", "Deep.", chain(1000) | {"properties": {"a": {"$ref": "#/$defs/0"}}})
    for fields in ({"response_schema": chain(1000)}, {"tools": (tool,), "tool_choice": ToolChoice.REQUIRED}):
        with pytest.raises(InvalidInput, match="references"):
            processors_for(asking(**fields), model)
