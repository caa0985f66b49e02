"""How warm, import and export read a prompt: as text, as a chat in JSON, or as token ids."""

import itertools
import json
from dataclasses import dataclass
from typing import Any

import click

from kvstore.wire.errors import InvalidInput
from kvstore.wire.limits import MIB
from kvstore.wire.text import format_size

_MAX_PROMPT_BYTES = 64 * MIB
_FILE = click.Path(dir_okay=False, allow_dash=True)

OPTIONS = (
    click.option("--prompt", help="The prompt's text."),
    click.option("--prompt-file", type=_FILE, help='A file with the text, or with JSON: "messages", and "tools".'),
    click.option("--tokens-file", type=_FILE, help="Or its token ids, as a JSON list."),
    click.option("--role", type=click.Choice(["system", "user"]), help="Whose message the text is."),
    click.option("--raw", is_flag=True, help="Tokenize the text as it is, without the chat template."),
)


def _read_text(path: str) -> str:
    try:
        with click.open_file(path, encoding="utf-8-sig") as file:
            text: str = file.read(_MAX_PROMPT_BYTES + 1)
    except UnicodeDecodeError:
        raise InvalidInput(f"{path} is not UTF-8 text; save it as UTF-8") from None
    if "\0" in text:
        raise InvalidInput(f"{path} is not UTF-8 text; save it as UTF-8")
    if not text.strip() or len(text) > _MAX_PROMPT_BYTES:
        raise InvalidInput(f"{path} is empty, or longer than {format_size(_MAX_PROMPT_BYTES)}")
    return text


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _chat_in(text: str) -> dict[str, Any] | None:
    """The body of a chat request, or its list of messages. Any other JSON is just text."""
    body = _json(text)
    body = {"messages": body} if isinstance(body, list) else body
    messages = body.get("messages") if isinstance(body, dict) else None
    is_chat = isinstance(messages, list) and messages and all(isinstance(m, dict) and "role" in m for m in messages)
    if is_chat and body.get("system"):
        raise InvalidInput("this chat has a \"system\" field, as in Anthropic's API; give it in OpenAI's form instead")
    return body if is_chat else None


def _shared_start(tokenizer: Any, chats: list[list[Any]], tools: Any = None, **options: Any) -> list[int]:
    """The tokens that all these chats begin with."""
    try:
        forms = [
            tokenizer.apply_chat_template(chat, tools=tools, add_generation_prompt=True, **options) for chat in chats
        ]
    except Exception as error:  # Templates raise what they like.
        raise InvalidInput(f"the model's chat template refuses this prompt ({error}); try --raw") from error
    return [same[0] for same in itertools.takewhile(lambda ids: len(set(ids)) == 1, zip(*forms, strict=False))]


def _as_system_prompt(tokenizer: Any, text: str) -> list[int]:
    """What every chat with it begins with, whether or not it ends in the file's last newline."""
    chats = [
        [{"role": "system", "content": text.rstrip() + ending}, {"role": "user", "content": question}]
        for ending, question in (("", "A"), ("\n", "1"), (" ", "?"))
    ]
    return _shared_start(tokenizer, chats)


def _as_user_message(tokenizer: Any, text: str) -> list[int]:
    """As mlx_lm.cache_prompt reads it."""
    messages = [{"role": "user", "content": text}]
    try:
        return list(tokenizer.apply_chat_template(messages, add_generation_prompt=False, continue_final_message=True))
    except Exception as error:
        raise InvalidInput(f"the model's chat template refuses this prompt ({error}); try --raw") from error


def _as_chat(tokenizer: Any, body: dict[str, Any]) -> list[int]:
    """What `serve` makes of it, up to where a user's next message or the reply begins."""
    from mlx_lm.server import process_message_content

    messages, options = body["messages"], body.get("chat_template_kwargs") or {}
    try:
        process_message_content(messages)
        options = dict(options)
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise InvalidInput(f"the chat is malformed: {error}") from error
    if messages[-1]["role"] in ("user", "tool"):
        chats = [messages, [*messages, {"role": "assistant", "content": "A"}, {"role": "user", "content": "1"}]]
    else:
        chats = [[*messages, {"role": "user", "content": question}] for question in ("A", "1", "?")]
    return _shared_start(tokenizer, chats, body.get("tools"), **options)


@dataclass(frozen=True)
class GivenPrompt:
    """It is read before the model is loaded, so that a mistake is refused at once."""

    value: Any
    role: str | None
    is_raw: bool

    @classmethod
    def take_from(cls, options: dict[str, Any]) -> "GivenPrompt":
        text, text_file, tokens_file, role, raw = map(
            options.pop, ("prompt", "prompt_file", "tokens_file", "role", "raw")
        )
        if [text, text_file, tokens_file].count(None) != 2:
            raise click.UsageError("give one of --prompt, --prompt-file and --tokens-file")
        if role and (raw or tokens_file):
            raise click.UsageError("--role goes with neither --raw nor --tokens-file")
        if tokens_file is not None:
            if not isinstance(tokens := _json(_read_text(tokens_file)), list):
                raise InvalidInput(f"{tokens_file} must hold a JSON list of token ids, such as [1, 15, 7]")
            return cls(tokens, None, is_raw=True)
        text = text if text_file is None else _read_text(text_file)
        return cls(text if role or raw else _chat_in(text) or text, role, raw)

    def readings(self, tokenizer: Any) -> list[Any]:
        """Its token ids. Text of no stated role has two: first as a system prompt, then as a user's message."""
        from kvstore_client.runtime.options import encode

        if isinstance(self.value, dict):
            if not tokenizer.has_chat_template:
                raise InvalidInput("this model has no chat template to lay out messages with")
            return [_as_chat(tokenizer, self.value)]
        if self.is_raw or not tokenizer.has_chat_template:
            return [encode(tokenizer, self.value)]
        readings, refusal = [], None
        for role, read in (("system", _as_system_prompt), ("user", _as_user_message)):
            try:
                readings += [read(tokenizer, self.value)] if self.role in (None, role) else []
            except InvalidInput as error:
                refusal = error
        if refusal and not readings:
            raise refusal
        return readings
