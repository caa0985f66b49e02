"""What the runtime needs of a model, whichever library loaded it."""

from collections.abc import Sequence
from typing import Any, Protocol

import mlx.core as mx

from kvstore_client.tensors.layers import Cache


class Feed(Protocol):
    """Runs one prompt and its reply through a model, with whatever inputs they have besides tokens.

    Those are image embeddings, and on some of mlx-vlm's models positions, which must not stay on the shared model.
    """

    may_batch: bool

    def step_end(self, start: int, end: int) -> int:
        """Returns where a prefill step that should cover these positions has to end, such as after an image."""

    def forward(self, tokens: mx.array, start: int, cache: Cache) -> mx.array:
        """Adds the tokens from position `start` on to the cache, and returns their logits, lazily."""


class Model(Protocol):
    """Hides which library loaded a model's weights. Only the model's thread calls it."""

    module: Any

    def new_cache(self) -> Cache:
        """Returns an empty cache for one prompt."""

    def feed(self, media: Any, start: int) -> Feed:
        """Returns the feed of a prompt whose cache holds `start` tokens. `media` is in the library's own form."""

    def forward_batch(self, feeds: Sequence[Feed], tokens: mx.array, cache: Cache) -> mx.array:
        """Adds one token of each feed to a batch's cache, and returns their logits."""
