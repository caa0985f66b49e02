"""Tells whether a model's cache rows depend on where its prefill steps begin and end.

The sweep in tests/sweep compares these rules with what each architecture of mlx-lm and mlx-vlm really does.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import mlx.nn as nn


@dataclass(frozen=True)
class StepRule:
    """How far a model's rows may be reused, whatever the steps that computed them."""

    threshold: int | None = None
    """Rows of steps that end at or before this many tokens do not depend on where steps begin and end.

    Past it they do. None: they never do. 0: they always do.
    """
    unstorable: str | None = None
    """Why nothing of this model may be stored, as a clause for a log line."""


def step_rule(module: Any) -> StepRule:
    """Returns the rule for a loaded mlx-lm model, or for a whole mlx-vlm model."""
    if reason := _why_unstorable(module):
        return StepRule(unstorable=reason)
    thresholds = [
        find(layer, parent)
        for layer, parent in _layers(module, None, set())
        for cls in type(layer).__mro__
        if (find := _THRESHOLDS.get(cls.__name__))
    ]
    return StepRule(min((each for each in thresholds if each is not None), default=None))


def _layers(value: Any, parent: Any, seen: set[int]) -> Iterator[tuple[Any, Any]]:
    """Yields each module with the one that holds it. Unlike `modules()`, it also looks under private names."""
    if id(value) in seen:
        return
    seen.add(id(value))
    if isinstance(value, nn.Module):
        yield value, parent
        parent = value
    for child in value.values() if isinstance(value, dict) else value:
        if isinstance(child, dict | list | tuple):
            yield from _layers(child, parent, seen)


def _why_unstorable(model: Any) -> str | None:
    config, language_model = getattr(model, "config", None), getattr(model, "language_model", None)
    denoises = any(getattr(config, name, None) is not None for name in ("canvas_length", "mask_token_id"))
    if denoises and hasattr(language_model, "generate") and getattr(config, "default_generation_mode", None) != "ar":
        return "it generates by diffusion, in which a token's rows depend on later tokens"
    if is_from(language_model, "mlx_vlm.models.unlimited_ocr") and _has_reply_window(language_model):
        return "its cache keeps all of the first prompt, and only a window of what follows"
    return None


def _has_reply_window(language_model: Any) -> bool:
    return any(type(layer).__name__ == "RingSlidingKVCache" for layer in language_model.make_cache())


def is_from(layer: Any, package: str) -> bool:
    """Returns whether the layer's class, or a base of it, is defined in this package."""
    return any(f"{cls.__module__}.".startswith(f"{package}.") for cls in type(layer).__mro__)


def _dynamic_ntk(rope: Any, attention: Any) -> int:
    """Returns where the base of the rotation starts to grow with the step's end."""
    if not hasattr(rope, "original_base"):
        return int(rope.max_position_embeddings)
    # InternLM's class mistakes the number of heads for the step's length, so it goes by the step's start.
    heads = getattr(attention, "n_heads", None)
    return max(int(rope.max_position_embeddings - heads + 1), 0) if heads else 0


def _long_rope(rope: Any, _: Any) -> int | None:
    """Returns where mlx-vlm's class turns a whole step over to its long factors. mlx-lm's always uses those."""
    if not hasattr(rope, "_short_freqs"):
        return None
    short = rope._short_freqs.tolist(), rope._short_scale.tolist()
    long = rope._long_freqs.tolist(), rope._long_scale.tolist()
    return None if short == long else int(rope.original_max_position_embeddings)


def _plamo3_window(decoder: Any, _: Any) -> int | None:
    """Returns the window, past which a step's first token sees one row less than the mask lets the others see."""
    return None if decoder.swa_idx is None else int(decoder.window_size)


def _block_sparse_attention(attention: Any, _: Any) -> int | None:
    """Returns 0 for Phi-3-small, which adds its boolean mask to the scores, so a token sees later ones of its step."""
    return 0 if hasattr(attention, "_block_sparse_mask") and attention.block_sparse else None


def _unscaled_prompt(decoder: Any, _: Any) -> int | None:
    """Returns 0 for mlx-vlm's Gemma 3n, which scales the embeddings of a reply's tokens and not those of a prompt's."""
    return 0 if is_from(decoder, "mlx_vlm.models.gemma3n") else None


def _overlapping_pools(compressor: Any, _: Any) -> int | None:
    """Returns 0 for DeepSeek-V4, where a pooled row takes in the group before it only if one step completes both."""
    return 0 if is_from(compressor, "mlx_vlm.models.deepseek_v4") and compressor.overlap else None


def _ngram_embedding(embedding: Any, _: Any) -> int | None:
    """Returns 0 for mlx-vlm's LongCat, whose prompt and reply do not see each other's tokens in their n-grams."""
    return 0 if is_from(embedding, "mlx_vlm.models.longcat_flash_ngram") else None


_THRESHOLDS: dict[str, Callable[[Any, Any], int | None]] = {
    "DynamicNTKScalingRoPE": _dynamic_ntk,
    "SuScaledRoPE": _long_rope,
    "Plamo3Decoder": _plamo3_window,
    "Attention": _block_sparse_attention,
    "Gemma3Model": _unscaled_prompt,
    "Compressor": _overlapping_pools,
    "NgramEmbedding": _ngram_embedding,
}
"""By the name of a layer's class, or of a base of it. Each function takes the layer and the module that holds it."""
