"""How a model's output becomes reasoning, text and calls."""

import dataclasses
import json

import mlx.core as mx
import pytest

import scripted
from kvstore.wire.errors import InvalidInput
from kvstore_client.chat import events
from kvstore_client.chat.events import FinishReason
from kvstore_client.chat.formats import reply_format
from kvstore_client.chat.prompts import prepare_prompt
from kvstore_client.chat.replies import Reply
from kvstore_client.chat.request import ChatRequest, Message, Thinking
from kvstore_client.chat.splitting import Splitter
from kvstore_client.runtime.sampling import Token
from scripted_chats import CLOCK, WRITE, Answer, chat_model, generate, module, user

each_template = pytest.mark.parametrize("template", scripted.TEMPLATES)

ASKED = ChatRequest(messages=(user("Go."),), tools=(WRITE, CLOCK))
ARGUMENTS = {
    "count": 3,
    "force": True,
    "path": "a",
    "tags": ["a", "{b"],
    "text": '\n a "日本" \\ }</tool_call> 🙂\n',
}
LONG = "a text that is long enough to be streamed"


def xml(name, **values):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def case(template, output, reasoning="", text="", calls=(), **fields):
    return pytest.param(template, dataclasses.replace(ASKED, **fields), output, (reasoning, text, list(calls)))


ANALYSIS = "<|channel|>analysis<|message|> Hm.\n<|end|><|start|>assistant"
CASES = [
    case("qwen3.6", "Hm.\n\nSo.\n</think>\n\n A <think> tag.\n", "Hm.\n\nSo.", " A <think> tag.\n"),
    case("qwen3.6", f"Hm.\n</think>\n\nOK.\n\n{xml('clock')}\n{xml('clock')}\n", "Hm.", "OK.", [("clock", {})] * 2),
    case("qwen3.6", f"Hm.\n\n{xml('clock')}", "Hm.", calls=[("clock", {})]),
    case("qwen3.6", "Plain.", text="Plain.", thinking=Thinking(is_enabled=False)),
    case(
        "qwen3-coder",
        xml("write", text=f'\n{LONG} "</tool_call>\\\n', path="12", count=2, force="True", tags='["a"]'),
        calls=[
            ("write", {"text": f'\n{LONG} "</tool_call>\\\n', "path": "12", "count": 2, "force": True, "tags": ["a"]})
        ],
    ),
    case("qwen3-coder", xml("write", path=LONG, count="many"), calls=[("write", {"path": LONG, "count": "many"})]),
    case("qwen3-coder", "A\n\n<tool_call>\nnonsense</tool_call> B", text="A\n\n<tool_call>\nnonsense</tool_call> B"),
    case("qwen3-coder", xml("clock").removesuffix("\n</tool_call>"), calls=[("clock", {})]),
    case("qwen3-coder", f"A\n\n{xml('clock')}", text=f"A\n\n{xml('clock')}", tools=()),
    case("qwen3-coder", xml("clock"), text=xml("clock"), prompt="Once", messages=()),
    case("qwen3-coder", xml("clock") + xml("write", path=LONG), calls=[("clock", {})], parallel_tool_calls=False),
    case("qwen3-coder", "Fine.", text="Fine.", messages=(user("What is <think>"),)),
    case(
        "qwen3-coder",
        f'<tool_call>\n{{"name": "write", "arguments": {{"path": "{LONG}\\"}}\\\\"}}}}\n</tool_call>',
        calls=[("write", {"path": LONG + '"}\\'})],
        tool_parser="json_tools",
    ),
    case(
        "qwen3-coder",
        "<tool_call>write<arg_key>count</arg_key><arg_value>2</arg_value></tool_call>",
        calls=[("write", {"count": 2})],
        tool_parser="glm47",
    ),
    case("qwen3-coder", '[TOOL_CALLS]write[ARGS]{"count": 2}', calls=[("write", {"count": 2})], tool_parser="mistral"),
    case("gemma4", "<|channel>thought\n\nHm.\n\n<channel|>Yes.", "\nHm.\n", "Yes."),
    case(
        "gemma4",
        f'<|tool_call>call:a.b{{-n:-1.5,o:{{k:[null,true]}},s:<|"|>{LONG}: {{"<|"|>}}<tool_call|>',
        calls=[("a.b", {"-n": -1.5, "o": {"k": [None, True]}, "s": LONG + ': {"'})],
    ),
    case("gemma4", "<|tool_call>call:write{a:b}<tool_call|>", text="<|tool_call>call:write{a:b}<tool_call|>"),
    case("gpt-oss", f"{ANALYSIS}<|channel|>final<|message|>\nYes.", " Hm.\n", "\nYes."),
    case(
        "gpt-oss",
        f'{ANALYSIS}<|channel|>commentary to=functions.write <|constrain|>json<|message|>{{"path":"{LONG}"}}',
        " Hm.\n",
        calls=[("write", {"path": LONG})],
    ),
    case("gpt-oss", " to=functions.clock<|channel|>commentary json<|message|>{}", calls=[("clock", {})]),
    case("gpt-oss", f" to=functions.clock<|channel|>commentary json<|message|>{LONG}", text=LONG),
]


@pytest.mark.parametrize(("template", "request_", "output", "expected"), CASES, ids=lambda each: str(each)[:12])
def test_the_output_means_the_same_however_it_is_split(template, request_, output, expected):
    model = chat_model(template)
    form = reply_format(request_, model, prepare_prompt(request_, model))
    halves = [[output[:at], output[at:]] for at in range(len(output))]
    evenly = [[output[at : at + size] for at in range(0, len(output), size)] for size in range(1, 8)]
    for pieces in (*halves, *evenly):
        splitter = Splitter(form, request_, (sent := []).append)
        for piece in pieces:
            splitter.feed(piece)
        splitter.finish(is_cut_short=False)
        answer = Answer.of(sent)
        assert (answer.reasoning, answer.text, answer.parsed_calls) == expected, pieces


def replay(template, output, request=ASKED, max_tokens=-1, is_bound=False, logprobs=None):
    """Gives a reply the tokens of some output and then an end token, and returns what it sent."""
    model, sent = chat_model(template), []
    reply = Reply(request, model, prepare_prompt(request, model), sent.append, max_tokens, is_bound)
    tokens = [*model.tokenizer.encode(output), model.tokenizer.eos_token_id]
    assert any(reply.on_token(Token(token, logprobs)) for token in tokens)
    return sent


@each_template
@pytest.mark.parametrize("calls", [[], [("write", ARGUMENTS), ("clock", {})]])
def test_a_reply_that_is_sent_back_renders_to_the_tokens_that_the_model_wrote(template, calls):
    # Gemma's template and gpt-oss's move the text beside a call.
    text = "" if calls and template in ("gemma4", "gpt-oss") else "Two lines,\n\nand 日本."
    request = dataclasses.replace(ASKED, messages=(user(scripted.say(text, "First.\nSecond.", calls)),))
    answer, written = generate(template, request)
    assert answer.reasoning == ("" if template == "qwen3-coder" else "First.\nSecond.")
    assert (answer.text, answer.parsed_calls) == (text, calls[:1] if template == "gpt-oss" else calls)
    assert answer.finished.reason is (FinishReason.TOOL_CALLS if calls else FinishReason.END)
    assert (answer.finished.reasoning_tokens > 0) == (template != "qwen3-coder")
    if calls or template in ("qwen3.6", "qwen3-coder"):  # The others drop the reasoning once the user speaks.
        reply = answer.message()
        more = [Message("tool", ("OK",), tool_call_id=call.id) for call in reply.tool_calls] or [user("Thanks.")]
        later = dataclasses.replace(request, messages=(*request.messages, reply, *more))
        assert prepare_prompt(later, chat_model(template)).tokens[: len(written)].tolist() == written


@each_template
def test_left_to_itself_the_scripted_model_runs_a_shell_and_answers(template):
    request = ChatRequest(messages=(user("Fix it."),), tools=(WRITE, dataclasses.replace(CLOCK, name="bash")))
    first, _ = generate(template, request)
    assert first.parsed_calls[0][0] == "bash"
    messages = (*request.messages, first.message(), Message("tool", ("kvstore",), tool_call_id="call_0"))
    second, _ = generate(template, dataclasses.replace(request, messages=messages))
    assert second.text.startswith("Done: ")
    third, _ = generate(template, dataclasses.replace(request, messages=(*messages, second.message(), user("Again."))))
    assert third.calls == first.calls


def test_the_scripted_model_shows_a_state_that_is_not_its_keys():
    network, tokenizer = module("qwen3-coder"), chat_model("qwen3-coder").tokenizer
    ours, other = network.make_cache(), network.make_cache()
    for cache, text in ((ours, "Hi"), (other, "Ho")):
        network(mx.array([tokenizer.encode(f"{text}<|im_start|>assistant")]), cache=cache)
    logits = network(mx.array([tokenizer.encode("\n")]), cache=[other[0], ours[1]])
    assert int(mx.argmax(logits)) == tokenizer.encode("WRONG CACHE")[0]


def test_the_scripted_model_batches():
    network, tokenizer = module("qwen3-coder"), chat_model("qwen3-coder").tokenizer
    texts, caches = ["Hi " * 30 + scripted.say("red"), scripted.say("blue")], [network.make_cache() for _ in "ab"]
    for cache, text in zip(caches, texts, strict=True):
        network(mx.array([tokenizer.encode(f"{text}<|im_start|>assistant")]), cache=cache)
    batch = [layers[0].merge(layers) for layers in zip(*caches, strict=True)]
    logits = network(mx.array([tokenizer.encode("\n")] * 2), cache=batch)
    assert [tokenizer.decode(row) for row in mx.argmax(logits, axis=-1).tolist()] == ["red", "blue"]


def test_arguments_stream_and_a_call_that_is_cut_short_stays_unclosed():
    output = xml("write", text=LONG * 3)
    pieces = [each.text for each in replay("qwen3-coder", output) if isinstance(each, events.CallArguments)]
    assert len(pieces) > 15 and json.loads("".join(pieces)) == {"text": LONG * 3}
    cut = Answer.of(replay("qwen3-coder", output, max_tokens=30))
    assert cut.calls[0][1].startswith('{"text": "a text') and not cut.calls[0][1].endswith("}")
    assert (cut.text, cut.finished) == ("", events.Finished(FinishReason.LENGTH, 30))
    early = Answer.of(replay("qwen3-coder", output, max_tokens=5, is_bound=True))
    assert not early.calls and early.text and output.startswith(early.text)
    assert early.finished.reason is FinishReason.CONTEXT


def test_a_call_that_goes_wrong_while_it_streams_also_comes_back_as_text():
    output = xml("write", text=LONG).replace("</function>", "<oops>")
    answer = Answer.of(replay("qwen3-coder", output))
    assert (answer.text, answer.finished.reason) == (output, FinishReason.END)
    assert not answer.calls[0][1].endswith("}")


@pytest.mark.parametrize(
    ("stop", "text", "word"),
    [
        (("ne tw",), " o", "ne tw"),
        (("two!", "本"), " one two 日", "本"),
        (("本 three!", ""), " one two 日本 three", None),
    ],
)
def test_stop_words_match_across_and_inside_tokens(stop, text, word):
    answer = Answer.of(replay("qwen3.6", " one two 日本 three", ChatRequest(prompt="Count:", stop=stop)))
    assert (answer.text, answer.finished.stop_word) == (text, word)
    assert answer.finished.reason is (FinishReason.STOP_WORD if word else FinishReason.END)


@each_template
def test_a_continued_message_goes_on_as_text(template):
    request = ChatRequest(messages=(user("Go."), Message("assistant", ("It is",))), continues_last_message=True)
    assert Answer.of(replay(template, " noon.", request))[:2] == ("", " noon.")


def test_logprobs_cover_marks_and_the_end_and_are_finite():
    tokenizer = chat_model("qwen3.6").tokenizer
    logprobs = mx.full(len(tokenizer) + 8, -mx.inf)
    logprobs[mx.array([len(tokenizer) + 1, 300])] = mx.array([-1.0, -2.0])
    sent = replay("qwen3.6", "a</think>b", dataclasses.replace(ASKED, top_logprobs=2), logprobs=logprobs)
    given = [each for event in sent if isinstance(event, events.Logprobs) for each in event.tokens]
    assert [(each.token, each.logprob) for each in given] == [(t, -9999) for t in ("a", "</think>", "b", "<|im_end|>")]
    assert [(each.id, each.logprob) for each in given[0].top] == [(len(tokenizer) + 1, -1), (300, -2)]


@pytest.mark.parametrize("name", ["unknown", "__init__", "a.b"])
def test_an_unknown_parser_is_refused(name, monkeypatch):
    monkeypatch.setattr("kvstore_client.chat.formats._PARSER_PACKAGES", ("mlx_lm.tool_parsers",))
    with pytest.raises(InvalidInput, match="no tool_parser"):
        replay("qwen3.6", "", dataclasses.replace(ASKED, tool_parser=name))
