"""mlx-vlm's models: their caches, and where their prompts can be cut into steps."""

import dataclasses
from typing import Any

import mlx.core as mx
import numpy as np
from mlx_vlm.apc_adapters import merge_cache_entries
from mlx_vlm.generate import ar
from mlx_vlm.models import cache as vlm
from mlx_vlm.models.base import InputEmbeddingsFeatures
from mlx_vlm.turboquant import BatchTurboQuantKVCache, TurboQuantKVCache

from kvstore.wire.images import ends_inside_image
from kvstore_client.engines import new_cache
from kvstore_client.models.media import as_one_piece, media_spans
from kvstore_client.tensors.layers import Cache, leaves, map_leaves
from kvstore_client.tokens import Tokens

_PACKED = "deepstack_visual_embeds"
_ROW_BATCHES = (vlm.BatchKVCache, vlm.BatchQuantizedKVCache, BatchTurboQuantKVCache)


def single_cache(model: Any, cold: Cache) -> Cache:
    """An empty cache for one prompt, quantized as mlx-vlm's `cold` cache for it is."""
    theirs = leaves(cold)

    def single(usual: Any) -> Any:
        layer = next(theirs)
        if isinstance(layer, vlm.BatchQuantizedKVCache):
            return vlm.QuantizedKVCache(layer.group_size, layer.bits)
        if isinstance(layer, BatchTurboQuantKVCache):
            return TurboQuantKVCache(layer.bits, layer.seed, layer.key_bits, layer.value_bits)
        return usual

    return map_leaves(single, new_cache(model))


def settings_text(cache: Cache) -> str:
    """A batch quantizes from the first token on, which gives other rows than `generate` does with the same bits."""
    for layer in leaves(cache):
        if isinstance(layer, vlm.QuantizedKVCache):
            return f"kv_bits={layer.bits} kv_group_size={layer.group_size}"
        if isinstance(layer, TurboQuantKVCache):
            return f"kv_quant_scheme=turboquant kv_key_bits={layer.key_bits:g} kv_value_bits={layer.value_bits:g}"
    return ""


def as_batch_of_one(cache: Cache, cold: Cache, length: int) -> Cache:
    """The cache in the classes of mlx-vlm's `cold` one, which it uses up. Rows are not copied."""
    theirs = leaves(cold)

    def batched(layer: Any) -> Any:
        empty = next(theirs)
        if type(empty) in _ROW_BATCHES and type(layer) in (vlm.KVCache, vlm.QuantizedKVCache, TurboQuantKVCache):
            if layer.keys is not None:
                empty.keys, empty.values, empty._idx, empty.offset = (
                    layer.keys,
                    layer.values,
                    length,
                    mx.array([length]),
                )
            return empty
        return merge_cache_entries([layer], [length]) or layer

    return map_leaves(batched, cache)


def takes_text_in_chunks(model: Any) -> bool:
    """If not, a token's rows may depend on later tokens."""
    return bool(ar._chunked_prefill_enabled(model, prefill_kwargs={"has_image_tokens": False}))


def _has_packed_features(batch: Any) -> bool:
    """Qwen3-VL adds features of its images to some layers. They have a row for each image token, and no others."""
    keys = batch._prompt_length_aware_keys
    return _PACKED in batch._prompt_kwargs and _PACKED not in keys and "visual_pos_masks" in keys


def give_each_row_its_features(rows: list[dict[str, Any]]) -> bool:
    """mlx-vlm splits a batch's arrays by prompt, but gives each prompt all of a list. False if we cannot split one."""
    if len(rows) < 2:
        return True
    names = (each.name for each in dataclasses.fields(InputEmbeddingsFeatures))
    unsplit = [name for name in names if rows[0].get(name) is not None and not isinstance(rows[0][name], mx.array)]
    if not unsplit:
        return True
    if unsplit != [_PACKED] or rows[0].get("visual_pos_masks") is None:
        return False
    ends = np.cumsum([int(row["visual_pos_masks"].sum()) for row in rows]).tolist()
    if any(len(features) != ends[-1] for features in rows[0][_PACKED]):
        return False
    for row, start, end in zip(rows, [0, *ends], ends, strict=False):
        row[_PACKED] = [features[start:end] for features in row[_PACKED]]
    return True


def _has_inputs_of_unknown_extent(batch: Any) -> bool:
    """Whether the vision side has given the model something that we cannot cut to fit a step."""
    known = {*batch._prompt_length_aware_keys, "rope_deltas", *([_PACKED] if _has_packed_features(batch) else [])}
    return any(each.name in batch._prompt_kwargs.keys() - known for each in dataclasses.fields(InputEmbeddingsFeatures))


def splittable(model: Any, batch: Any, tokens: Tokens, ids: Tokens) -> tuple[Tokens, bool] | None:
    """Returns ids that let no hit end where the model cannot be stopped, and whether steps may end in images.

    Returns None if the prompt has to be computed in one piece, or has inputs that its ids do not stand for.
    """
    has_other_inputs = any(name in batch._prompt_kwargs for name in ("cross_attention_states", "encoder_outputs"))
    length = len(ids)
    if has_other_inputs or batch._inputs_embeds.shape[1] != length or length < 2:
        return None
    spans = media_spans(model.config, tokens)
    if ar._chunked_prefill_enabled(model, input_ids=batch._input_ids, prefill_kwargs=batch._prompt_kwargs):
        return as_one_piece(ids, spans[-1][1]) if spans and _has_inputs_of_unknown_extent(batch) else ids, True
    if not (spans and spans[-1][1] < length and takes_text_in_chunks(model)):
        return None
    # An image's tokens attend to each other. Only a model that names its spans does so after earlier steps too.
    return ids if batch._image_spans else as_one_piece(ids, spans[-1][1]), False


class PromptBatchFeed:
    """Takes a prefill's steps with one of mlx-vlm's prompt batches, which holds this one prompt and has taken none."""

    may_batch = False

    def __init__(self, batch: Any, ids: Tokens, splits_images: bool, start: int) -> None:
        self._batch, self._ids, self._splits_images = batch, ids, splits_images
        self.step_limit = len(ids)
        inputs = batch._prompt_kwargs
        self._packed = (
            (inputs[_PACKED], np.array(inputs["visual_pos_masks"])[0]) if _has_packed_features(batch) else None
        )
        batch._input_ids, batch._inputs_embeds = batch._input_ids[:, start:], batch._inputs_embeds[:, start:]
        for key in batch._prompt_length_aware_keys:
            batch._prompt_kwargs[key] = ar._slice_sequence_aligned_prompt_kwarg(
                key, batch._prompt_kwargs[key], start=start
            )
        batch._cached_tokens_per_row, batch._suffix_lens = [start], [len(ids) - start]

    def step_end(self, start: int, end: int) -> int:
        end = min(end, start + self.step_limit)
        while not self._splits_images and ends_inside_image(self._ids, end):
            end += 1
        return end

    def forward(self, tokens: mx.array, start: int, cache: Cache) -> mx.array:
        """Takes a step of the prefill, which has no logits."""
        batch = self._batch
        batch.prompt_cache, batch.prefill_step_size = list(cache), len(tokens)
        if self._packed:  # mlx-vlm's batch would start each step on the first image's rows.
            features, is_visual = self._packed
            batch._prompt_kwargs[_PACKED] = [each[int(is_visual[:start].sum()) :] for each in features]
        if batch.prompt_step() != len(tokens):
            raise RuntimeError("mlx-vlm took another step than it was asked to")
        return tokens
