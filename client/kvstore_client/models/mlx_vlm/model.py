"""mlx-vlm's models, behind the runtime's interface."""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx
from mlx_vlm.apc_adapters import merge_cache_entries

from kvstore_client.engines import new_cache
from kvstore_client.models.mlx_vlm.caches import can_merge
from kvstore_client.models.mlx_vlm.feeds import Inputs, SteplessFeed, VlmFeed, logits_of
from kvstore_client.models.mlx_vlm.state import PromptState, needs_an_image, shares_steps, switches_weights
from kvstore_client.models.protocol import Feed
from kvstore_client.tensors.layers import Cache, leaves
from kvstore_client.tokens import Tokens


class VlmModel:
    """Runs a model that mlx-vlm has loaded. A prompt's media are `Inputs`."""

    def __init__(
        self, module: Any, vision_cache: Any = None, has_drafter: bool = False, is_diffusion: bool = False
    ) -> None:
        self.module, self._vision_cache, self._is_diffusion = module, vision_cache, is_diffusion
        # A drafter keeps a cache of its own, for one reply.
        self.runs_alone = has_drafter or is_diffusion or switches_weights(module)
        self._batch_state = PromptState(module, {})

    def new_cache(self) -> Cache:
        return [] if self._is_diffusion else new_cache(self.module)

    def feed(self, tokens: Tokens, ids: Tokens, media: Inputs | None) -> Feed:
        inputs = media or Inputs()
        # Only a trace comes without inputs, and it takes no steps on a feed without ids.
        if self._is_diffusion or (media is None and needs_an_image(self.module)):
            return SteplessFeed(tokens, inputs)
        return VlmFeed(self.module, tokens, ids, inputs, self._vision_cache if inputs.may_be_remembered else None)

    def forget_features(self) -> None:
        """Starts an empty vision cache. A prompt that is running keeps the old one, so any thread may call this."""
        if self._vision_cache is not None:
            self._vision_cache = type(self._vision_cache)(max_size=self._vision_cache.max_size)

    def can_merge(self, cache: Cache) -> bool:
        is_quantized = any(hasattr(layer, "bits") for layer in leaves(cache))
        return shares_steps(self.module, is_quantized) and all(map(can_merge, leaves(cache)))

    def merge(self, caches: Sequence[Cache], lengths: Sequence[int]) -> Cache:
        return [merge_cache_entries(list(layers), list(lengths)) for layers in zip(*caches, strict=True)]

    def forward_batch(self, feeds: Sequence[Any], tokens: mx.array, cache: Cache) -> mx.array:
        deltas = {}
        if any(feed.rope_deltas is not None for feed in feeds):
            rows = [mx.zeros((1, 1), mx.int32) if feed.rope_deltas is None else feed.rope_deltas for feed in feeds]
            deltas["rope_deltas"] = mx.concatenate(rows)
        self._batch_state.set_rope_deltas(deltas.get("rope_deltas"))
        with self._batch_state:
            return logits_of(self.module.language_model(tokens[:, None], cache=cache, **deltas))
