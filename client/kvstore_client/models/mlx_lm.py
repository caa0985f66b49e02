"""mlx-lm's models, behind the runtime's interface."""

from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.utils import does_model_support_input_embeddings

from kvstore.wire.errors import InvalidInput
from kvstore_client.models.protocol import Feed
from kvstore_client.tensors.layers import Cache

Embed = Callable[[int], mx.array | None]
"""Returns a prompt's input embeddings from a position on, or None if its tokens will do from there."""


class _TokenFeed:
    def __init__(self, module: Any, embeddings: mx.array | None, start: int) -> None:
        self._module, self._embeddings, self._start = module, embeddings, start
        self.may_batch = embeddings is None

    def step_end(self, start: int, end: int) -> int:
        if self._embeddings is not None and start < self._start + len(self._embeddings):
            return min(end, self._start + len(self._embeddings))
        return end

    def forward(self, tokens: mx.array, start: int, cache: Cache) -> mx.array:
        extra, first = {}, start - self._start
        if self._embeddings is not None and first < len(self._embeddings):
            extra["input_embeddings"] = self._embeddings[None, first : first + len(tokens)]
        logits: mx.array = self._module(tokens[None], cache=cache, **extra)
        return logits


class MlxLmModel:
    """Runs a model that mlx-lm has loaded. A prompt's media are an `Embed`."""

    def __init__(self, module: Any) -> None:
        self.module = module

    def new_cache(self) -> Cache:
        return list(make_prompt_cache(self.module))

    def feed(self, media: Embed | None, start: int) -> Feed:
        embeddings = media(start) if media else None
        if embeddings is not None and not does_model_support_input_embeddings(self.module):
            raise InvalidInput("this model does not take input_embeddings")
        return _TokenFeed(self.module, embeddings, start)

    def forward_batch(self, feeds: Sequence[Feed], tokens: mx.array, cache: Cache) -> mx.array:
        logits: mx.array = self.module(tokens[:, None], cache=cache)
        return logits
