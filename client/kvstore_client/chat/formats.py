"""How a model marks its reasoning and its tool calls, from what mlx-lm and mlx-vlm know of it and from its template."""

import dataclasses
import enum
import importlib
import importlib.util
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from kvstore.wire.errors import InvalidInput
from kvstore_client.caching.planning import Prompt
from kvstore_client.chat.per_model import per_model
from kvstore_client.chat.request import ChatRequest
from kvstore_client.chat.templates import PROBE_REASONING, PROBE_TEXT, PROBE_TOOL, traits_of
from kvstore_client.models.loaded import ChatModel

HARMONY = "harmony"
"""gpt-oss's format, in which a reply is several messages, each with a header."""

_REASONING_MARKS = (
    ("<think>", "</think>"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),
    ("<mm:think>", "</mm:think>"),
    ("<seed:think>", "</seed:think>"),
    ("[THINK]", "[/THINK]"),
)
_ENDS_AFTER_CALLS = {HARMONY: ("<|call|>", "<|return|>"), "gemma4": ("<|tool_response>",)}
_PARSER_PACKAGES = ("mlx_lm.tool_parsers", "mlx_vlm.tools.parsers")
_OPENER_TOKENS = 16


class Section(enum.Enum):
    """Names the part of a reply that the model is writing. The values are mlx-lm's."""

    TEXT = "normal"
    REASONING = "reasoning"
    CALL = "tool"
    HEADER = "header"


class CallFormat(NamedTuple):
    """Holds the marks around a tool call, and a library's parser for what is between them."""

    name: str
    start: str
    end: str
    """Empty if the calls last to the reply's end."""
    parse: Callable[[str, Any], Any] | None
    around_name: tuple[str, str] | None = None
    """What the template writes from `start` to a tool's name, and the character after it."""


class Gaps(NamedTuple):
    """Holds the whitespace that the template itself writes. A reply leaves it out, or it would be there twice."""

    before_reasoning: str = "\n"
    after_reasoning: str = "\n"
    before_text: str = "\n\n"
    before_call: str = "\n"


@dataclass(frozen=True)
class ReplyFormat:
    """Says how to read one model's replies."""

    end_tokens: frozenset[int]
    first: Section = Section.TEXT
    reasoning: tuple[str, str] | None = None
    """The marks that open and close it."""
    calls: CallFormat | None = None
    gaps: Gaps = field(default_factory=lambda: Gaps("", "", "", ""))
    transitions: dict[Section, dict[str, Section]] = field(default_factory=dict)
    """Any other marks, by the section in which they count, with the section that they begin."""
    is_harmony: bool = False
    may_open_reasoning: bool = True
    """The prompt has not closed it already."""


def _named_format(name: str) -> CallFormat:
    for package in _PARSER_PACKAGES:
        is_installed = importlib.util.find_spec(package.partition(".")[0]) is not None
        if is_installed and re.fullmatch(r"[a-z]\w*", name) and importlib.util.find_spec(f"{package}.{name}"):
            module = importlib.import_module(f"{package}.{name}")
            return CallFormat(name, module.tool_call_start, module.tool_call_end, module.parse_tool_call)
    raise InvalidInput(f"there is no tool_parser named {name}")


def _detected_format(tokenizer: Any, source: str) -> CallFormat | None:
    if parse := tokenizer.tool_parser:
        name = parse.__module__.rpartition(".")[2]
        return CallFormat(name, tokenizer.tool_call_start, tokenizer.tool_call_end or "", parse)
    if "tool" not in source or importlib.util.find_spec("mlx_vlm") is None:
        return None
    specs = [spec for spec in importlib.import_module("mlx_vlm.tools.registry").SPECS if spec.matches(source)]
    return _named_format(max(specs, key=lambda spec: spec.priority).name) if specs else None


def _call_format(model: ChatModel, source: str, parser: str | None) -> CallFormat | None:
    calls = _named_format(parser) if parser else _detected_format(model.tokenizer, source)
    sample = traits_of(model, True).sample_reply
    if calls and (found := re.search(f"{re.escape(calls.start)}(.*?){PROBE_TOOL}(.)", sample, re.DOTALL)):
        return calls._replace(around_name=(found[1], found[2]))
    return calls


def _gaps(sample: str, reasoning: tuple[str, str] | None, calls: CallFormat | None) -> Gaps:
    start, end = reasoning or ("\0", "\0")
    neighbours = (
        (start, PROBE_REASONING),
        (PROBE_REASONING, end),
        (end, PROBE_TEXT),
        (PROBE_TEXT, calls.start if calls else "\0"),
    )
    found = [re.search(rf"{re.escape(left)}(\s*){re.escape(right)}", sample) for left, right in neighbours]
    return Gaps(*(match[1] if match else usual for match, usual in zip(found, Gaps(), strict=True)))


def _end_tokens(model: ChatModel, name: str) -> frozenset[int]:
    """Converted models often lack the token with which a call hands over to the tool."""
    encoded = [model.tokenizer.encode(mark, add_special_tokens=False) for mark in _ENDS_AFTER_CALLS.get(name, ())]
    return model.end_tokens | {tokens[0] for tokens in encoded if len(tokens) == 1}


def _harmony(model: ChatModel, has_tools: bool) -> ReplyFormat:
    ends = dict.fromkeys(("<|end|>", "<|start|>"), Section.HEADER)
    return ReplyFormat(
        _end_tokens(model, HARMONY),
        Section.HEADER,
        ("<|channel|>analysis<|message|>", "<|end|>"),
        CallFormat(HARMONY, "", "<|call|>", None) if has_tools else None,
        transitions={Section.HEADER: {"<|message|>": Section.TEXT}}
        | dict.fromkeys((Section.TEXT, Section.REASONING, Section.CALL), ends),
        is_harmony=True,
    )


@per_model
def _format_of(model: ChatModel, has_tools: bool, parser: str | None) -> ReplyFormat:
    tokenizer, source = model.tokenizer, model.chat_template(has_tools)
    if source is None:
        return ReplyFormat(model.end_tokens)
    if parser == HARMONY or ("<|channel|>" in source and "<|message|>" in source):
        return _harmony(model, has_tools)
    reasoning = next((marks for marks in _REASONING_MARKS if marks[1] in source), None)
    if tokenizer.has_thinking:
        reasoning = tokenizer.think_start, tokenizer.think_end
    calls = _call_format(model, source, parser) if has_tools else None
    transitions = {  # Older releases of mlx-lm know of no such marks.
        Section(section): {mark: Section(target) for mark, target in edges}
        for section, edges in getattr(tokenizer, "response_transitions", {}).items()
    }
    dropped = getattr(tokenizer, "structural_markers", ())
    transitions.setdefault(Section.TEXT, {}).update(dict.fromkeys(dropped, Section.TEXT))
    return ReplyFormat(
        _end_tokens(model, calls.name if calls else ""),
        Section(getattr(tokenizer, "response_initial_state", None) or Section.TEXT),
        reasoning,
        calls,
        _gaps(traits_of(model, has_tools).sample_reply, reasoning, calls),
        transitions,
    )


def reply_format(request: ChatRequest, model: ChatModel, prompt: Prompt) -> ReplyFormat:
    """Returns how to read the reply to one prompt, which may have opened the reasoning or closed it."""
    if request.prompt is not None:
        return ReplyFormat(model.end_tokens)
    form = _format_of(model, bool(request.tools), request.tool_parser if request.tools else None)
    thinking = request.thinking
    if thinking.start_token and thinking.end_token and not form.is_harmony:
        form = dataclasses.replace(form, reasoning=(thinking.start_token, thinking.end_token))
    start, end = form.reasoning or ("\0", "\0")
    if request.continues_last_message:
        begun = "".join(part for part in request.messages[-1].content if isinstance(part, str))
        first = Section.REASONING if begun.rfind(start) > begun.rfind(end) else Section.TEXT
        gaps = form.gaps._replace(before_reasoning="")
        return dataclasses.replace(form, first=first, gaps=gaps, may_open_reasoning=False)
    # Only the prompt's very end counts. Further back, a mark may be one that the user wrote.
    tail = model.tokenizer.decode(prompt.tokens[-_OPENER_TOKENS:].tolist())
    if tail.rstrip().endswith(start):
        gaps = form.gaps if tail.endswith(start) else form.gaps._replace(before_reasoning="")
        return dataclasses.replace(form, first=Section.REASONING, gaps=gaps)
    return dataclasses.replace(form, may_open_reasoning=not tail.rstrip().endswith(end))
