"""What the runtime needs of a model, whichever library loaded it."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import mlx.core as mx

from kvstore_client.tensors.layers import Cache
from kvstore_client.tokens import Tokens

Sample = Callable[[mx.array], mx.array]
"""Draws one token from each row of log-probabilities."""

OwnDecoding = Callable[[Cache], Iterator[list[int]]]
"""Generates a reply in the library's own way, some tokens at a time. It takes the cache of the prefill over."""


class Feed(Protocol):
    """Runs one prompt and its reply through a model, with whatever inputs they have besides tokens.

    Those are image embeddings, and on some of mlx-vlm's models positions, which must not stay on the shared model.
    """

    ids: Tokens | None
    """By which the prompt may be stored. None if the model must take it in one piece, so that nothing can be reused."""

    @property
    def may_batch(self) -> bool: ...

    def begin(self, start: int) -> None:
        """Readies the inputs, for a cache that holds `start` tokens."""

    def step_end(self, start: int, end: int) -> int:
        """Returns where a prefill step that should cover these positions has to end, such as after an image."""

    def forward(self, tokens: mx.array, start: int, cache: Cache) -> mx.array:
        """Adds the tokens from position `start` on to the cache, and returns their logits, lazily."""

    def own_decoding(self) -> OwnDecoding | None:
        """Returns the library's own way to generate this reply, if it has one: by a drafter, or by diffusion."""


class Model(Protocol):
    """Hides which library loaded a model's weights. Only the model's thread calls it."""

    module: Any

    @property
    def runs_alone(self) -> bool:
        """Whether it keeps a request's state outside the cache and the feed, so that requests cannot take turns."""

    def new_cache(self) -> Cache:
        """Returns an empty cache for one prompt."""

    def feed(self, tokens: Tokens, ids: Tokens, media: Any) -> Feed:
        """Returns the feed of a prompt. `media` is in the library's own form, or None."""

    def can_merge(self, cache: Cache) -> bool:
        """Returns whether a batch can take this cache in and give it back."""

    def merge(self, caches: Sequence[Cache], lengths: Sequence[int]) -> Cache:
        """Returns a batch's cache, whose layers have `extend`, `extract` and `filter`."""

    def forward_batch(self, feeds: Sequence[Feed], tokens: mx.array, cache: Cache) -> mx.array:
        """Adds one token of each feed to a batch's cache, and returns their logits."""
