"""How requests are rendered, and where their checkpoints go."""

import dataclasses
import json
from types import SimpleNamespace

import numpy as np
import pytest
from mlx_lm import server
from mlx_lm.tokenizer_utils import TokenizerWrapper

import scripted
import tiny
from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire.errors import InvalidInput
from kvstore_client.chat.events import PromptTooLong
from kvstore_client.chat.prompts import prepare_prompt
from kvstore_client.chat.request import ChatRequest, Message, Thinking, Tool, ToolCall, ToolReference
from kvstore_client.chat.tools import tool_json
from kvstore_client.cli.prompts import GivenPrompt
from kvstore_client.models.loaded import Encoded
from kvstore_client.models.mlx_lm import MlxLmChatModel
from kvstore_client.models.options import Media
from kvstore_client.tokens import common_length
from scripted_chats import SEARCH, WRITE, OtherTemplate, chat_model, text_of, user

each_template = pytest.mark.parametrize("template", scripted.TEMPLATES)

SYSTEM = Message("system", ("Be brief. " * 20,))
CALL = Message("assistant", (), "I should write.", (ToolCall("call_0001", "write", '{"path": "a", "count": 1}'),))
RESULT = Message("tool", ("Written. " * 20,), tool_call_id="call_0001")
ANSWER = Message("assistant", ("It is done.",), "That worked.")
IMAGE = Media("image", b"pixels")


def chat(*messages, tools=(WRITE,), **fields):
    return ChatRequest(messages=messages, tools=tools, **fields)


def stock_tokens(tokenizer, messages, tools=None, role_mapping=None):
    provider = SimpleNamespace(processor=None, cli_args=SimpleNamespace(chat_template_args={}))
    request = SimpleNamespace(request_type="chat", messages=messages, tools=tools, role_mapping=role_mapping)
    arguments = SimpleNamespace(chat_template_kwargs=None)
    return server.ResponseGenerator._tokenize(SimpleNamespace(model_provider=provider), tokenizer, request, arguments)[
        0
    ]


@each_template
def test_what_the_rules_leave_alone_is_the_stock_servers(template):
    call = {
        "id": "call_0001",
        "type": "function",
        "function": {"name": "write", "arguments": '{"path": "a", "count": 1}'},
    }
    stock = [
        {"role": "system", "content": [{"type": "text", "text": "Be "}, {"type": "text", "text": "brief."}]},
        {"role": "user", "content": "Write."},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": RESULT.content[0], "tool_call_id": "call_0001"},
    ]
    ours = chat(Message("system", ("Be ", "brief.")), user("Write."), dataclasses.replace(CALL, reasoning=None), RESULT)
    model = chat_model(template)
    assert prepare_prompt(ours, model).tokens.tolist() == stock_tokens(model.tokenizer, stock, [tool_json(WRITE)])


@pytest.mark.parametrize("role_mapping", [None, {"user": "Q: ", "assistant": "A: ", "stop": "|"}])
def test_a_model_without_a_template_is_prompted_as_by_the_stock_server(role_mapping):
    plain = tiny.characters()
    plain.chat_template = None
    tokenizer = TokenizerWrapper(plain)
    request = chat(Message("system", ("S",)), user("U"), role_mapping=role_mapping)
    stock = [{"role": "system", "content": "S"}, {"role": "user", "content": "U"}]
    ours = prepare_prompt(request, MlxLmChatModel(tokenizer)).tokens.tolist()
    assert ours == stock_tokens(tokenizer, stock, role_mapping=role_mapping)


@pytest.mark.parametrize("template", ["qwen3.5", "qwen3.6", "gemma4", "gpt-oss"])
def test_reasoning_reaches_the_template_and_stays_if_it_can(template):
    model, loop = chat_model(template), (user("Write."), CALL, RESULT)
    assert CALL.reasoning in text_of(chat(*loop), model)
    later = chat(*loop, ANSWER, user("Thanks."))
    assert (CALL.reasoning in text_of(later, model)) == (template in ("qwen3.6", "gemma4"))
    refused = dataclasses.replace(later, template_arguments={"preserve_thinking": False})
    assert CALL.reasoning not in text_of(refused, model)


@pytest.mark.parametrize(
    ("template", "shown"),
    [
        ("qwen3.6", "<|im_start|>user\nPlan."),
        ("qwen3-coder", "<|im_start|>developer\nPlan."),
        ("gemma4", "<|turn>developer\nPlan."),
        ("gpt-oss", "<|start|>user<|message|>Plan."),
    ],
)
def test_a_later_developer_message_keeps_its_role_only_if_the_template_does(template, shown):
    text = text_of(chat(user("Hi."), ANSWER, Message("developer", ("Plan.",)), user("Go.")), chat_model(template))
    assert text.index("It is done.") < text.index(shown) < text.index("Go.")


def test_a_leading_developer_message_is_qwens_system_prompt():
    developer, system = (
        text_of(chat(Message(r, ("S",)), user("U")), chat_model("qwen3.6")) for r in ("developer", "system")
    )
    assert developer == system


@pytest.mark.parametrize("name", ["deepseekv3", "gemma3", "llama3_1", "glm4_7", "mistral_nemo"])
def test_templates_that_hoist_or_demand_alternation_show_a_later_system_message_in_place(name):
    text = text_of(chat(user("Hi."), ANSWER, Message("system", ("Plan.",)), user("Go."), tools=()), OtherTemplate(name))
    assert text.index("It is done.") < text.index("Plan.") < text.index("Go.")


def test_gpt_oss_is_shown_every_call_and_text_and_undescribed_tool():
    calls = (ToolCall("1", "write", "{}"), ToolCall("2", "bare", "{}"))
    results = [Message("tool", (f"Result {id_}",), tool_call_id=id_) for id_ in "21"]
    request = chat(
        user("Go."), Message("assistant", ("Text.",), "Thought.", calls), *results, tools=(WRITE, Tool("bare"))
    )
    text = text_of(request, chat_model("gpt-oss"))
    assert "Thought.\n\nText." in text
    for name, id_ in (("write", 1), ("bare", 2)):
        assert f'functions.{name} to=assistant<|channel|>commentary<|message|>"Result {id_}"' in text


def test_a_deferred_tool_is_defined_where_it_is_loaded():
    loading = dataclasses.replace(RESULT, content=(ToolReference("search"), ToolReference("gone")))
    text = text_of(chat(user("Go."), CALL, loading, tools=(WRITE, SEARCH)), chat_model("qwen3.6"))
    before, _, after = text.rpartition("<tool_response>")
    assert "search" not in before and json.dumps(tool_json(SEARCH)) in after and "gone" in after


@pytest.mark.parametrize("parts", [("{}", "Be brief."), ("{}", "\n\n", "Be brief."), ("{}\nBe brief.",)])
def test_the_billing_line_is_removed_from_the_system_prompt_alone(parts):
    line, model = "x-anthropic-billing-header: cc_version=2; cch=1;", chat_model("qwen3-coder")
    billed = text_of(chat(Message("system", tuple(each.format(line) for each in parts)), user(line)), model)
    assert billed == text_of(chat(Message("system", ("Be brief.",)), user(line)), model) and line in billed


def test_a_tools_keywords_and_properties_are_ordered_and_its_lists_are_not():
    properties = {"b": {}, "type": {"enum": ["z", "a"], "description": "D", "type": "string"}, "a": {}, "z": {}}
    schema = {"x-b": 1, "required": ["z", "type"], "properties": properties, "x-a": 1, "type": "object"}
    assert json.dumps(tool_json(Tool("t", parameters=schema))["function"]["parameters"]) == (
        '{"type": "object", "properties": {"z": {}, "type": {"type": "string", "description": "D", "enum": ["z", "a"]},'
        ' "a": {}, "b": {}}, "required": ["z", "type"], "x-a": 1, "x-b": 1}'
    )


def test_thinking_reaches_the_template_unless_its_arguments_say_otherwise():
    off = chat(user("Hi."), thinking=Thinking(is_enabled=False))
    assert text_of(off, chat_model("qwen3.6")).endswith("</think>\n\n")
    overruled = dataclasses.replace(off, template_arguments={"enable_thinking": True})
    assert text_of(overruled, chat_model("qwen3.6")).endswith("<think>\n")
    high = chat(user("Hi."), thinking=Thinking(effort="high"))
    assert "Reasoning: high" in text_of(high, chat_model("gpt-oss"))
    assert "set to xhigh" in text_of(high, OtherTemplate("qwen3_8"))  # It refuses "high".


def test_a_cut_call_and_half_a_surrogate_pair_do_not_end_a_conversation():
    cut = Message("assistant", tool_calls=(ToolCall("1", "write", '{"path": "ab'),))
    halved = Message("assistant", tool_calls=(ToolCall("2", "write", json.dumps({"path": "a\ud83d"})),))
    text = text_of(chat(user("a"), cut, RESULT, halved, RESULT), chat_model("qwen3.6"))
    assert "a\ufffd" in text and '{"path": "ab' in text


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        (chat(), "no messages"),
        (ChatRequest(prompt=""), "empty"),
        (ChatRequest(prompt=(1, 10**6)), "token 1000000"),
        (chat(user(IMAGE)), "no image"),
        (chat(user("Hi."), Message("critic", ("No.",))), "Unexpected message role"),
        (chat(user("Hi."), continues_last_message=True), "continued"),
        (chat(user("Hi."), template_arguments={"chat_template": "{{ 1 }}"}), "cannot set chat_template"),
    ],
)
def test_mistakes_are_named(request_, message):
    with pytest.raises(InvalidInput, match=message):
        prepare_prompt(request_, chat_model("qwen3.6"))


class Seeing(OtherTemplate):
    """Makes 50 tokens of each image."""

    def __init__(self, name):
        super().__init__(name)
        self.takes_media = frozenset(["image"])

    def encode(self, text, media, options, is_chat, owner=None):
        assert text.count("<|image_pad|>") == len(media)
        tokens = np.array(self.tokenizer.encode(text.replace("<|image_pad|>", "<|image_pad|>" * 50)))
        return Encoded(tokens, tokens)


def shared(model, *requests):
    return common_length(*(prepare_prompt(each, model).tokens for each in requests))


@each_template
@pytest.mark.parametrize("system", [(SYSTEM,), (), (SYSTEM, Message("developer", ("Ask first.",)))])
def test_the_system_prompt_ends_where_the_next_chat_parts_also_after_a_result(template, system):
    model, request = chat_model(template), chat(*system, user("Write."), CALL, RESULT)
    prompt = prepare_prompt(request, model)
    assert prompt.system_end == shared(model, request, chat(*system, user("Other."))) > 0
    assert not prompt.ends_with_user


def test_boundaries_hold_on_either_side_of_images():
    model, earlier = Seeing("qwen3_6"), (SYSTEM, user(IMAGE, "What?"), ANSWER)
    request = chat(*earlier, user("And this?", IMAGE))
    prompt = prepare_prompt(request, model)
    assert prompt.system_end == shared(model, request, chat(SYSTEM, user("Other.")))
    (at,) = prompt.message_checkpoints(prompt.system_end)
    assert model.tokenizer.decode(prompt.tokens[at:].tolist()).startswith("<|im_start|>user\nAnd this?")


def test_an_image_in_a_result_follows_it_if_the_template_would_drop_it():
    request = chat(user("Look."), CALL, dataclasses.replace(RESULT, content=("Here.", IMAGE)))
    assert "<|vision_end|>\n</tool_response>" in text_of(request, Seeing("qwen3_6"))
    model = Seeing("qwen3_6")
    model.source = model.source.replace("{{- content }}\n        {{- '\\n</tool", "Zresult{{- '\\n</tool")
    assert "</tool_response><|im_end|>\n<|im_start|>user\n<|vision_start|>" in text_of(request, model)


def test_checkpoints_are_where_later_requests_part():
    model, history = chat_model("qwen3.5"), (SYSTEM, user("Hi."), ANSWER, user("Write."), CALL, RESULT)
    request = chat(*history, user("Wait."), user("It is noon.", is_transient=True), user("Go on."))
    prompt = prepare_prompt(request, model)
    places = sorted(prompt.message_checkpoints(prompt.system_end))
    tails = [model.tokenizer.decode(prompt.tokens[at:].tolist()) for at in places]
    assert [tail.split(".")[0] for tail in tails] == ["<|im_start|>user\nIt is noon", "<|im_start|>user\nGo on"]
    plan = prepare_prompt(chat(*history), model).message_checkpoints(0)
    assert plan[shared(model, chat(*history), chat(*history, ANSWER, user("Next.")))].role == pb.Checkpoint.USER


@each_template
def test_a_later_turn_renders_and_tokenizes_the_history_once(template, monkeypatch):
    model = chat_model(template)
    request = chat(SYSTEM, user("Hi."), ANSWER, user("Write."), *(CALL, RESULT) * 60)
    length, sizes = len(text_of(request, model)), []
    render, encode = model.apply_template, model.tokenizer.encode
    monkeypatch.setattr(model, "apply_template", lambda *a, **k: (sizes.append(len(t := render(*a, **k))), t)[1])
    monkeypatch.setattr(encode.__self__, "encode", lambda text, **k: (sizes.append(len(text)), encode(text, **k))[1])
    prompt = prepare_prompt(request, model)
    assert prompt.message_checkpoints(len(prompt.tokens) - 150)
    assert [size for size in sizes if size > length / 4] == [length, length]


def test_the_command_line_stores_what_the_server_asks_for():
    model = chat_model("qwen3.6")
    function = {
        "parameters": dict(reversed(WRITE.parameters.items())),
        "name": "write",
        "description": WRITE.description,
    }
    body = {"messages": [{"role": "developer", "content": SYSTEM.content[0]}], "tools": [{"function": function}]}
    (tokens,) = GivenPrompt(body, None, False).readings(model.tokenizer)
    prompt = prepare_prompt(chat(SYSTEM, user("Hi.")), model)
    assert tokens == prompt.tokens[: prompt.system_end].tolist()


@pytest.mark.parametrize("fields", [{"prompt": "word " * 10**6}, {"messages": (user("word " * 10**6),)}])
def test_a_text_far_past_the_limit_is_not_tokenized_whole(fields, monkeypatch):
    model, lengths = OtherTemplate("qwen3"), []
    encode = model.tokenizer.encode
    monkeypatch.setattr(
        model.tokenizer._tokenizer,
        "encode",
        lambda text, **options: lengths.append(len(text)) or encode(text, **options),
    )
    with pytest.raises(PromptTooLong) as caught:
        prepare_prompt(ChatRequest(**fields), model, context_length=1000)
    assert 0 < sum(lengths) < 100_000
    assert caught.value.num_tokens == pytest.approx(len(encode("word " * 1000)) * 1000, rel=0.02)
