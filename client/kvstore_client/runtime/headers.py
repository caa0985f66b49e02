"""A chat template's own words, and the checkpoints that they give the preamble of a prompt that came as tokens."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

from kvstore_client.caching.planning import CheckpointPlan, Headers
from kvstore_client.caching.preamble import changing_lines, plan_preamble, tokens_before
from kvstore_client.tokens import Tokens, as_tokens, common_chars, find_run

_SYSTEM, _USER, _REPLY, _TOOL = "Qzsystem", "Qzuser", "Qzreply", "qztool"
_TOOLS = [
    {
        "type": "function",
        "function": {"name": _TOOL, "description": "", "parameters": {"type": "object", "properties": {}}},
    }
]
_TOKENS_THAT_END_THE_TOOLS = 8


_known: weakref.WeakKeyDictionary[Any, Headers] = weakref.WeakKeyDictionary()


def _render(apply_template: Callable[..., Any], *messages: tuple[str, str], **arguments: Any) -> str:
    chat = [{"role": role, "content": content} for role, content in messages]
    try:
        return str(apply_template(chat, add_generation_prompt=True, **arguments))
    except Exception:  # Templates raise what they like, and a tokenizer may have none.
        return ""


def _between(text: str, first: str, second: str) -> str:
    between, found, _ = text.partition(first)[2].partition(second)
    return between if found else ""


def headers_of(tokenizer: Any, apply_template: Callable[..., Any] | None = None) -> Headers:
    """Learns a tokenizer's headers by rendering a few short chats, with its own template unless another is given."""
    if tokenizer not in _known:
        apply_template = apply_template or functools.partial(tokenizer.apply_chat_template, tokenize=False)
        system, user = ("system", _SYSTEM), ("user", _USER)
        chat = _render(apply_template, user, ("assistant", _REPLY), user)
        with_tools = _render(apply_template, system, user, tools=_TOOLS)
        after_reply, after_system = _between(chat, _REPLY, _USER), _between(with_tools, _SYSTEM, _USER)
        before_reply, opener = _between(chat, _USER, _REPLY), chat.rpartition(_USER)[2]
        texts = (
            after_reply[len(after_reply) - common_chars(after_reply[::-1], (after_system or after_reply)[::-1]) :],
            opener[: common_chars(before_reply, opener)],
            _between(with_tools, _TOOL, _SYSTEM),
        )
        # The space at either end may share a token with the text beside it.
        runs = [as_tokens(tokenizer.encode(text.strip(), add_special_tokens=False)) for text in texts]
        _known[tokenizer] = Headers(runs[0], runs[1], runs[2][-_TOKENS_THAT_END_THE_TOOLS:])
    return _known[tokenizer]


def _end_of(tokens: Tokens, run: Tokens, occurrence: int = 1) -> int:
    found = find_run(tokens, run, occurrence)
    return found + len(run) if found >= 0 else 0


def preamble_checkpoints(tokenizer: Any, tokens: Tokens, start: int) -> CheckpointPlan:
    """Returns those past `start`: after the tools, before the lines that change, and where users' messages begin."""
    headers = headers_of(tokenizer)
    preamble = tokens[: _end_of(tokens, headers.assistant)]
    question = len(preamble) - find_run(preamble[::-1], headers.user[::-1])
    if not start < question <= len(preamble):
        return {}
    system_end = _end_of(preamble, headers.user)
    tools_end = _end_of(preamble[:system_end], headers.after_tools)
    likely = [tools_end, system_end, question]
    for first, last in ((tools_end, system_end), (system_end, question)):
        part = preamble[first:last]
        text = tokenizer.decode(part.tolist())
        likely += [first + tokens_before(tokenizer, text, chars, part) for chars in changing_lines(text, 0, len(text))]
    return plan_preamble(start, likely)
