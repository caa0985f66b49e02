"""Chats with the scripted model in this process, random conversations, and the check that their prompts only grow.

for seed in range(10):
    requests = conversation(seed)  # Or [translated(each) for each in ...], through an API.
    check_growth(template, requests)
"""

import dataclasses
import functools
import itertools
import json
import random
import re
import tempfile
from pathlib import Path
from typing import NamedTuple

import mlx.core as mx
from mlx_lm.utils import load_model, load_tokenizer

import scripted
import templates
from kvstore_client.chat import events
from kvstore_client.chat.constraints import make_processors
from kvstore_client.chat.prompts import prepare_prompt
from kvstore_client.chat.replies import Reply
from kvstore_client.chat.request import ChatRequest, Message, Tool, ToolCall, ToolChoice, ToolReference
from kvstore_client.models.mlx_lm import MlxLmChatModel
from kvstore_client.runtime.sampling import Token, normalized

_PROPERTIES = {
    "path": {"type": "string", "description": "Where."},
    "text": {"type": "string"},
    "count": {"type": "integer"},
    "force": {"type": "boolean"},
    "mode": {"type": "string", "enum": ["append", "replace"]},
    "tags": {"type": "array", "items": {"type": "string"}},
}
WRITE = Tool("write", "Writes a file.", {"type": "object", "properties": _PROPERTIES, "required": ["path", "count"]})
CLOCK = Tool("clock", "Tells the time.", {"type": "object", "properties": {}, "additionalProperties": False})
SEARCH = Tool("search", "Searches.", {"type": "object", "properties": {"query": {"type": "string"}}}, is_deferred=True)


@functools.cache
def _scratch():
    return tempfile.TemporaryDirectory()


@functools.cache
def folder(template):
    return scripted.save(Path(_scratch().name) / template, template)


@functools.cache
def module(template):
    return load_model(folder(template), trust_remote_code=True)[0]


@functools.cache
def chat_model(template):
    """Returns the ChatModel for one of scripted.TEMPLATES."""
    config = json.loads((folder(template) / "config.json").read_text())
    model = MlxLmChatModel(load_tokenizer(folder(template), eos_token_ids=config["eos_token_id"][:1]))
    model.vocabulary_size = config["vocab_size"]
    return model


class OtherTemplate(MlxLmChatModel):
    """Renders with any of trl's templates, on Qwen's tokenizer."""

    def __init__(self, name):
        super().__init__(chat_model("qwen3.6").tokenizer)
        self.source = templates.source(name)

    def chat_template(self, has_tools):
        return self.source

    def apply_template(self, messages, **arguments):
        return super().apply_template(messages, chat_template=self.source, **arguments)


def user(*parts, **fields):
    return Message("user", parts, **fields)


def text_of(request, model):
    """Returns the prompt that the model is given."""
    return model.tokenizer.decode(prepare_prompt(request, model).tokens.tolist())


class Answer(NamedTuple):
    reasoning: str
    text: str
    calls: list
    """Each is a name, and its arguments as JSON."""
    finished: events.Finished

    @classmethod
    def of(cls, sent):
        calls = []
        for event in sent:
            if isinstance(event, events.CallStarted):
                calls.append((event.name, ""))
            elif isinstance(event, events.CallArguments):
                calls[-1] = calls[-1][0], calls[-1][1] + event.text
        texts = ("".join(e.text for e in sent if isinstance(e, kind)) for kind in (events.Reasoning, events.Text))
        return cls(*texts, calls, sent[-1])

    @property
    def parsed_calls(self):
        return [(name, json.loads(arguments)) for name, arguments in self.calls]

    def message(self):
        """Returns it as a client sends it back."""
        calls = tuple(ToolCall(f"call_{index}", *call) for index, call in enumerate(self.calls))
        return Message("assistant", (self.text,), self.reasoning or None, calls)


def generate(template, request, max_tokens=300):
    """Runs the scripted model under the request's constraints. Returns the answer, and all the tokens."""
    model, network, sent = chat_model(template), module(template), []
    prompt = prepare_prompt(request, model)
    reply, processors = (
        Reply(request, model, prompt, sent.append, max_tokens, False),
        make_processors(request, model, prompt),
    )
    tokens, cache, fed = prompt.tokens.tolist(), network.make_cache(), 0
    while True:
        logits, fed = network(mx.array([tokens[fed:]]), cache=cache)[:, -1], len(tokens)
        for processor in processors:
            logits = processor(mx.array(tokens), logits)
        tokens.append(int(mx.argmax(logits)))
        if reply.on_token(Token(tokens[-1], normalized(logits)[0])):
            return Answer.of(sent), tokens


def _shuffled(value, rng):
    if isinstance(value, dict):
        return {key: _shuffled(value[key], rng) for key in rng.sample(list(value), len(value))}
    return value


def conversation(seed, turns=8):
    """Returns an agent's requests, each with all the messages of the last, a reply, and something new.

    From one to the next it shuffles its tools' keys, and changes its billing line, tool_choice and response schema.
    Each text has a word of its own, such as w12w.
    """
    rng, numbers = random.Random(seed), itertools.count()
    returns_reasoning, has_billing_line = rng.random() < 0.7, rng.random() < 0.5

    def words():
        return f"w{next(numbers)}w" + rng.choice(["", ".", " café 日本", "\n\n- a\n", ' "b" {c}', " \n"])

    def reply(num_calls):
        arguments = [json.dumps({"path": words(), "count": rng.randrange(9)}) for _ in range(num_calls)]
        calls = tuple(ToolCall(f"call_{next(numbers)}", WRITE.name, each) for each in arguments)
        text = (words(),) if not calls or rng.random() < 0.4 else ()
        return Message("assistant", text, words() if returns_reasoning else None, calls)

    def instructions(chance):
        return [Message(rng.choice(["system", "developer"]), (words(),))] if rng.random() < chance else []

    system, messages, tools, requests = words(), [*instructions(0.4), user(words())], [WRITE, CLOCK], []
    for _ in range(turns):
        billing = (f"x-anthropic-billing-header: cch={rng.random()};",) if has_billing_line else ()
        request = ChatRequest(
            messages=(Message("system", (*billing, system)), *messages),
            tools=tuple(dataclasses.replace(each, parameters=_shuffled(each.parameters, rng)) for each in tools),
            tool_choice=rng.choice(list(ToolChoice)),
            response_schema=rng.choice([None, {"type": "object"}]),
        )
        requests.append(request)
        messages.append(turn := reply(rng.choice([0, 1, 1, 2])))
        for call in turn.tool_calls:
            loads = SEARCH not in tools and rng.random() < 0.3
            tools += [SEARCH] if loads else []
            messages.append(Message("tool", (ToolReference(SEARCH.name) if loads else words(),), tool_call_id=call.id))
        messages += instructions(0.15)
        if not turn.tool_calls or rng.random() < 0.2:
            messages += [user(words()), *instructions(0.15)]
    return requests


_REASONING = re.compile(
    r"<think>.*?</think>\n\n|<\|channel>thought.*?<channel\|>|<\|start\|>assistant<\|channel\|>analysis.*?<\|end\|>",
    re.DOTALL,
)
_OPENER = re.compile(r"(<think>\n|(<turn\|>\n)?<\|channel>thought\n)\Z")
"""What a prompt ends with, and the history may lay out otherwise."""


def _parting(first, second):
    at = next((at for at, char in enumerate(second) if first[at : at + 1] != char), len(second))
    return f"after {first[max(at - 60, 0) : at]!r}, {first[at : at + 60]!r} became {second[at : at + 60]!r}"


def check_growth(template, requests):
    """Asserts that each prompt has all that was said, in order, and begins with the last prompt.

    A template may take back its opener, and once a tool loop is over, the loop's reasoning unless it can keep that.
    """
    model = chat_model(template)
    prompts = [prepare_prompt(request, model).tokens.tolist() for request in requests]
    texts = [model.tokenizer.decode(tokens) for tokens in prompts]
    for request, text in zip(requests, texts, strict=True):
        parts = [part for each in request.messages if each.role != "assistant" for part in each.content]
        said = re.findall(r"w\d+w", " ".join(part for part in parts if isinstance(part, str)))
        assert [word for word in re.findall(r"w\d+w", text) if word in said] == said
        for call in (call for each in request.messages for call in each.tool_calls):
            assert re.search(r"w\d+w", call.arguments)[0] in text
        assert ("Searches." in text) == any(isinstance(part, ToolReference) for part in parts)
    for index, (earlier, later) in enumerate(itertools.pairwise(requests)):
        added = later.messages[len(earlier.messages) :]
        is_kept = template == "qwen3-coder" or (template == "qwen3.6" and added[0].reasoning is not None)
        stable = _OPENER.sub("", texts[index])
        if is_kept or all(each.role == "tool" for each in added[1:]):
            tokens = model.tokenizer.encode(stable, add_special_tokens=False)
            assert texts[index + 1].startswith(stable), _parting(stable, texts[index + 1])
            assert prompts[index + 1][: len(tokens)] == tokens
        else:
            stable = _REASONING.sub("", stable)
            bare = _REASONING.sub("", texts[index + 1])
            assert bare.startswith(stable), _parting(stable, bare)
