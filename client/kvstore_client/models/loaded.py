"""What `chat/` needs of a model that a server has loaded, whichever library loaded it."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from kvstore_client.models.options import Media
from kvstore_client.tokens import Tokens


class Encoded(NamedTuple):
    """Holds a prompt as the model takes it."""

    tokens: Tokens
    ids: Tokens
    """As the store knows them, with images as negative ids."""
    media: Any = None
    """For the model's `feed`."""


class ChatModel(Protocol):
    """Turns messages into text, and text into tokens. Any thread may call it."""

    tokenizer: Any
    """mlx-lm's TokenizerWrapper, on either engine."""
    end_tokens: frozenset[int]
    vocabulary_size: int
    """The width of the logits, which may be more than the tokenizer has tokens."""
    takes_media: frozenset[str]
    """The kinds of `Media` that it can be given."""

    def chat_template(self, has_tools: bool) -> str | None:
        """Returns the source of its template: "" for one that is written in Python, and None if there is none."""

    def apply_template(self, messages: list[dict[str, Any]], **arguments: Any) -> str:
        """Renders messages in transformers' form. `arguments` has add_generation_prompt, any tools, and so on.

        Content is text; or, in a message with media, a list of {"type": "text", "text": ...}, {"type": "image"},
        {"type": "video"} and {"type": "audio"}.
        """

    def encode(self, text: str, media: Sequence[Media], options: dict[str, Any], is_chat: bool) -> Encoded:
        """Tokenizes a prompt, with its media in the order of their placeholders. A template has added any BOS."""
