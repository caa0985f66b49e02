"""How warm, import and export read a prompt: as text, as a chat in JSON, or as token ids."""

import dataclasses
import itertools
import json
import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import click

from kvstore.wire.errors import InvalidInput
from kvstore.wire.limits import MIB
from kvstore.wire.text import format_size

if TYPE_CHECKING:  # They import MLX, which most commands do without.
    from kvstore_client.chat.request import ChatRequest
    from kvstore_client.models.loaded import ChatModel

_MAX_PROMPT_BYTES = 64 * MIB
_CHAT_KEY = re.compile(r"""["'](messages|role)["']\s*:""")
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


def _json(text: str, source: str, advice: str) -> Any:
    from kvstore_client.chat.json_values import without_lone_surrogates

    try:
        return json.loads(without_lone_surrogates(text.encode()))
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"{source} is not valid JSON ({error}); {advice}") from None


def _chat_in(text: str, source: str) -> dict[str, Any] | None:
    """The body of a chat request, or its list of messages. Any other JSON is just text.

    A chat with a slip in it is refused. As text it would be stored, and no client's prompt would ever hit it.
    """
    advice = "mend it, or give --role to have it read as text"
    if not (source.lower().endswith(".json") or (text.lstrip().startswith(("{", "[")) and _CHAT_KEY.search(text))):
        return None
    body = _json(text, source, advice)
    if isinstance(body, list) and any(map(_is_message, body)):
        body = {"messages": body}
    if not (isinstance(body, dict) and "messages" in body):
        return None
    if not (isinstance(messages := body["messages"], list) and messages and all(map(_is_message, messages))):
        raise InvalidInput(f'{source} must have a list of messages, each with a "role"; {advice}')
    if body.get("system"):
        raise InvalidInput("this chat has a \"system\" field, as in Anthropic's API; give it in OpenAI's form instead")
    return body


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and "role" in value


def _shared_start(model: "ChatModel", request: "ChatRequest", *endings: list[tuple[str, str]]) -> list[int]:
    """The tokens that `serve` begins with, whichever of these roles and texts follow the request's messages."""
    from kvstore_client.chat.prompts import prepare_prompt
    from kvstore_client.chat.request import Message

    forms = []
    for ending in endings:
        messages = (*request.messages, *(Message(role, (text,)) for role, text in ending))
        whole = dataclasses.replace(request, messages=messages, continues_last_message=False)
        forms.append(prepare_prompt(whole, model).tokens.tolist())
    return [same[0] for same in itertools.takewhile(lambda ids: len(set(ids)) == 1, zip(*forms, strict=False))]


def _as_system_prompt(model: "ChatModel", text: str) -> list[int]:
    """What every chat with it begins with, whether or not it ends in the file's last newline."""
    from kvstore_client.chat.request import ChatRequest

    chats = [
        [("system", text.rstrip() + ending), ("user", question)]
        for ending, question in (("", "A"), ("\n", "1"), (" ", "?"))
    ]
    return _shared_start(model, ChatRequest(), *chats)


def _as_user_message(model: "ChatModel", text: str) -> list[int]:
    """As mlx_lm.cache_prompt reads it."""
    from kvstore_client.chat.prompts import Chat
    from kvstore_client.chat.request import ChatRequest, Message

    chat = Chat.of(ChatRequest(messages=(Message("user", (text,)),)), model)
    rendered = chat.render(chat.messages, opens_reply=False, continues=True)
    tokens: list[int] = model.encode(rendered, (), {}, True).tokens.tolist()
    return tokens


def _as_chat(model: "ChatModel", body: dict[str, Any]) -> list[int]:
    """What `serve` makes of it, up to where a user's next message or the reply begins."""
    from kvstore_client.api.bodies import validate
    from kvstore_client.api.chat_completions import ChatBody, to_chat_request
    from kvstore_client.api.media import MediaLoader
    from kvstore_client.chat.events import RequestError

    try:
        request = to_chat_request(validate(ChatBody, body), None, MediaLoader(False))
    except RequestError as error:
        raise InvalidInput(f"the chat is malformed: {error}") from None
    if request.messages[-1].role in ("user", "tool"):
        return _shared_start(model, request, [], [("assistant", "A"), ("user", "1")])
    return _shared_start(model, request, *([("user", question)] for question in ("A", "1", "?")))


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
            wanted = "must hold a JSON list of token ids, such as [1, 15, 7]"
            if not isinstance(tokens := _json(_read_text(tokens_file), tokens_file, f"it {wanted}"), list):
                raise InvalidInput(f"{tokens_file} {wanted}")
            return cls(tokens, None, is_raw=True)
        if text is not None and text.encode(errors="replace").decode() != text:
            raise InvalidInput("--prompt is not UTF-8 text")
        text = text if text_file is None else _read_text(text_file)
        return cls(text if role or raw else _chat_in(text, text_file or "the prompt") or text, role, raw)

    def readings(self, tokenizer: Any) -> list[Any]:
        """Its token ids. Text of no stated role has two: first as a system prompt, then as a user's message."""
        from kvstore_client.models.mlx_lm import MlxLmChatModel
        from kvstore_client.runtime.options import encode

        model = MlxLmChatModel(tokenizer)
        if isinstance(self.value, dict):
            if not tokenizer.has_chat_template:
                raise InvalidInput("this model has no chat template to lay out messages with")
            return [_as_chat(model, self.value)]
        if self.is_raw or not tokenizer.has_chat_template:
            return [encode(tokenizer, self.value)]
        readings, refusal = [], None
        for role, read in (("system", _as_system_prompt), ("user", _as_user_message)):
            try:
                readings += [read(model, self.value)] if self.role in (None, role) else []
            except InvalidInput as error:
                refusal = InvalidInput(f"{error}; try --raw")
        if refusal and not readings:
            raise refusal
        return readings
