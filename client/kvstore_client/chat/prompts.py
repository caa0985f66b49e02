"""Turns a request into the tokens that the model is given, and says where later prompts will part from them."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from kvstore.wire.errors import InvalidInput
from kvstore.wire.limits import MAX_TOKENS
from kvstore_client.caching.planning import Headers, Prompt, opener_start
from kvstore_client.chat.blocks import Blocks
from kvstore_client.chat.boundaries import Boundaries
from kvstore_client.chat.events import PromptTooLong
from kvstore_client.chat.messages import (
    content_of,
    count_system_messages,
    fit_messages,
    media_of,
    template_arguments,
    template_message,
    without_billing_line,
)
from kvstore_client.chat.request import ChatRequest, Message
from kvstore_client.chat.templates import TemplateMessage, traits_of
from kvstore_client.models.loaded import ChatModel, Encoded
from kvstore_client.models.options import Media
from kvstore_client.runtime.headers import headers_of
from kvstore_client.tokenizing import Owner
from kvstore_client.tokens import as_tokens

_PLAIN_ROLES = {"system": "ASSISTANT's RULE: ", "user": "USER: ", "assistant": "ASSISTANT: ", "stop": "\n"}
"""What mlx_lm.server writes for a model without a template."""
_OUR_ARGUMENTS = frozenset(
    {"messages", "conversation", "tokenize", "add_generation_prompt", "continue_final_message", "chat_template"}
)
_MOST_USUAL_CHARS_PER_TOKEN = 5
_SLICE_CHARS = 65536


@dataclass(frozen=True)
class Chat:
    """Holds a request's conversation as the model's template takes it."""

    model: ChatModel
    messages: list[TemplateMessage]
    arguments: dict[str, Any]
    media: list[Media]
    num_system_messages: int
    first_transient: int | None
    fitted: list[Message]
    """The same messages, each still in its parts."""

    @classmethod
    def of(cls, request: ChatRequest, model: ChatModel) -> "Chat":
        """Applies the rules by which prompts only grow."""
        if ours := sorted(_OUR_ARGUMENTS & request.template_arguments.keys()):
            raise InvalidInput(f"the template's arguments cannot set {ours[0]}")
        traits = traits_of(model, any(not tool.is_deferred for tool in request.tools))
        given = without_billing_line(request.messages)
        fitted = fit_messages(given, traits)
        return cls(
            model,
            [template_message(message, request.tools, traits) for message in fitted],
            template_arguments(request, traits),
            media_of(fitted),
            min(count_system_messages(given), len(fitted) - 1),
            next((index for index, message in enumerate(fitted) if message.is_transient), None),
            fitted,
        )

    def render(self, messages: Sequence[TemplateMessage], opens_reply: bool, continues: bool = False) -> str:
        """Applies the template, with this conversation's tools and arguments, to any messages."""
        arguments = self.arguments | ({"continue_final_message": True} if continues else {})
        try:
            copies = [dict(each) for each in messages]  # A template that is written in Python may change them.
            return self.model.apply_template(copies, add_generation_prompt=opens_reply, **arguments)
        except Exception as error:  # Templates raise what they like.
            raise InvalidInput(f"the model's chat template refuses this prompt ({error})") from None


def _without_template(request: ChatRequest) -> str:
    roles, lines = request.role_mapping or _PLAIN_ROLES, []
    for message in without_billing_line(request.messages):
        role = "system" if message.role == "developer" and "developer" not in roles else message.role
        lines += [roles.get(role, ""), str(content_of(message.content, request.tools)), roles.get("stop", "")]
    if request.continues_last_message:
        return "".join(lines[:-1])
    return "".join([*lines, roles.get("assistant", "")]).rstrip()


def too_long(num_tokens: int, context_length: int) -> PromptTooLong:
    """Returns the error for a prompt that leaves its reply no room."""
    message = f"this model's context holds {context_length:,} tokens, with the reply's"
    return PromptTooLong(num_tokens, context_length - 1, message)


def _refuse_huge(text: str, model: ChatModel, context_length: int) -> None:
    """Refuses a text far past the context, with an estimate of its tokens. Each takes some 300 bytes to tokenize."""
    if len(text) <= _MOST_USUAL_CHARS_PER_TOKEN * context_length:
        return
    num_tokens = 0
    for start in range(0, len(text), _SLICE_CHARS):
        piece = text[start : start + _SLICE_CHARS]
        num_tokens += len(model.tokenizer.encode(piece, add_special_tokens=False))
        if num_tokens > 1.1 * context_length:  # A cut can add a few tokens.
            raise too_long(num_tokens * len(text) // (start + len(piece)), context_length)


def _completion(prompt: str | tuple[int, ...], model: ChatModel, context_length: int, owner: Owner) -> Encoded:
    if isinstance(prompt, str):
        _refuse_huge(prompt, model, context_length)
        return model.encode(prompt, (), {}, False, owner)
    # MLX does not check indices, so such a token would read outside the embeddings.
    if outside := [token for token in prompt if not 0 <= token < model.vocabulary_size]:
        raise InvalidInput(
            f"the prompt has the token {outside[0]}, and this model's are 0 to {model.vocabulary_size - 1}"
        )
    tokens = as_tokens(prompt)
    return Encoded(tokens, tokens)


def _prompt(encoded: Encoded, model: ChatModel, **boundaries: Any) -> Prompt:
    if not len(encoded.tokens):
        raise InvalidInput("the prompt is empty")
    opener = opener_start(model.tokenizer, encoded.tokens)
    return Prompt(encoded.tokens, encoded.ids, opener, media=encoded.media, **boundaries)


def headers_for(model: ChatModel) -> Callable[[], Headers]:
    """Returns a function that gives the headers of a model's template, and has no reference to the model."""
    headers = headers_of(model.tokenizer, model.apply_template)
    return lambda: headers


def _check_messages(request: ChatRequest, takes_media: frozenset[str]) -> None:
    if not request.messages:
        raise InvalidInput("there are no messages")
    if request.continues_last_message and request.messages[-1].role != "assistant":
        raise InvalidInput("only an assistant's message can be continued")
    if refused := [media.kind for media in media_of(request.messages) if media.kind not in takes_media]:
        raise InvalidInput(f"this model takes no {refused[0]} input")


def prepare_prompt(request: ChatRequest, model: ChatModel, context_length: int = MAX_TOKENS) -> Prompt:
    """Renders and tokenizes a request, on any thread. It raises InvalidInput for the caller's mistakes."""
    owner = Owner(request.salt, request.cache_write)
    if request.prompt is not None:
        return _prompt(_completion(request.prompt, model, context_length, owner), model)
    has_template = model.chat_template(bool(request.tools)) is not None
    _check_messages(request, model.takes_media if has_template else frozenset())
    if not has_template:
        return _prompt(_completion(_without_template(request), model, context_length, owner), model)
    chat, continues = Chat.of(request, model), request.continues_last_message
    text = chat.render(chat.messages, not continues, continues)
    _refuse_huge(text, model, context_length)
    encoded = model.encode(text, chat.media, request.media_options, True, owner)
    boundaries = Boundaries(model, chat.messages, chat.render, text, encoded.tokens, chat.first_transient)
    has_system_prompt = chat.num_system_messages or chat.arguments["tools"]
    system_end = boundaries.system_end(chat.num_system_messages) if has_system_prompt else 0
    blocks = Blocks(model.tokenizer, chat.fitted, chat.num_system_messages, text, encoded.tokens, system_end)
    return _prompt(
        encoded,
        model,
        system_end=system_end,
        ends_with_user=chat.messages[-1]["role"] == "user",
        message_checkpoints=functools.partial(boundaries.checkpoints, blocks),
        get_headers=headers_for(model),
        ends_in_transient=request.messages[-1].is_transient,
        own_words_end=blocks.own_words_end(request.messages),
    )
