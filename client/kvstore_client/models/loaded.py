"""What a server needs of a model that it has loaded, whichever library loaded it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import mlx.core as mx

from kvstore_client.models.options import Media, SamplingOptions
from kvstore_client.models.protocol import Model, Sample
from kvstore_client.tensors.layers import Cache
from kvstore_client.tokenizing import Owner
from kvstore_client.tokens import Tokens

_CONTEXT_NAMES = ("max_position_embeddings", "n_positions", "max_sequence_length", "max_seq_len", "seq_length")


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

    def encode(
        self, text: str, media: Sequence[Media], options: dict[str, Any], is_chat: bool, owner: Owner | None = None
    ) -> Encoded:
        """Tokenizes a prompt, with its media in the order of their placeholders. A template has added any BOS.

        With an owner, text that one of its recent prompts began with is not tokenized again.
        """


class ModelPaths(NamedTuple):
    """Names a model with its adapter and its draft model, each a folder or a repository."""

    model: str
    adapter: str | None = None
    draft: str | None = None


class Sampling(NamedTuple):
    """Holds the functions that turn one request's logits into tokens."""

    sample: Sample | None
    processors: list[Callable[[mx.array, mx.array], mx.array]]
    sample_at: Callable[[mx.array, int], mx.array] | None = None
    """In place of `sample`, for a seed that goes by the token's position in the reply."""


class LoadedModel(ChatModel, Protocol):
    """Holds all that a server has loaded for one model."""

    model: Model
    draft: Model | None
    context_length: int | None
    store_options: dict[str, Any]
    """For `Client.for_model`."""

    def cache_format(self, num_tokens: int) -> tuple[Cache, str] | None:
        """Returns a prompt's empty cache and its settings, if the library decides those and not the store."""

    def expand(self, media: Media) -> list[Media]:
        """Returns media in a kind that the model takes, such as a video's frames."""

    def forget_media(self) -> None:
        """Drops what it remembers of earlier requests' media, on any thread."""

    def sampling(self, options: SamplingOptions) -> Sampling:
        """Makes a request's sampler and logits processors, on the model's thread."""

    def media_for(
        self, media: Any, options: SamplingOptions, sampling: Sampling, max_tokens: int, needs_logits: bool
    ) -> Any:
        """Returns a prompt's media with what the library needs to generate its reply by itself, if it may."""


def first_line(error: Exception) -> str:
    """Returns the part of a library's error that is worth showing."""
    return (str(error).strip() or type(error).__name__).splitlines()[0]


def context_length(config: dict[str, Any]) -> int | None:
    """Returns the most tokens that a model's configuration allows, with its RoPE scaling; None if it names no limit."""
    for name in ("text_config", "language_config", "llm_config"):
        if isinstance(config.get(name), dict):
            config = config | config[name]
    length = next((config[name] for name in _CONTEXT_NAMES if isinstance(config.get(name), int)), None)
    scaling = config.get("rope_scaling") or config.get("rope_parameters") or {}
    scaling = scaling.get("full_attention", scaling)
    kind, factor = scaling.get("rope_type") or scaling.get("type") or "", scaling.get("factor")
    if not length or length < 0 or not isinstance(factor, int | float):
        return length if length and length > 0 else None
    # Some configurations give the length before scaling, and others the length after it.
    if "yarn" in kind:
        return max(length, int(scaling.get("original_max_position_embeddings", length) * factor))
    return int(length * factor) if kind == "dynamic" else length
