"""Checks that a cache from a file is what a model computes for some tokens, by computing a little of it again."""

import hashlib
from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten

from kvstore.wire.errors import InvalidInput
from kvstore_client.caching.scope import Scope
from kvstore_client.caching.settings import Settings
from kvstore_client.runtime.options import check_vocabulary
from kvstore_client.tensors.files import CacheFile
from kvstore_client.tensors.layers import Cache, evaluate, is_ring, keeps_all_rows, leaves, rewound_layer
from kvstore_client.tensors.snapshot import Description
from kvstore_client.tokens import Tokens

_TOKENS_TO_COMPUTE = 32
_STEP_SIZE = 512
# The most that a layer may differ, over its size, to be taken without trust. It allows for other prefill steps.
# It cannot allow for another chip: in bfloat16 that may move deep layers by 3%, as far as a light fine-tune does.
_ROUNDING_BFLOAT16, _ROUNDING_FLOAT16, _ROUNDING_32_BITS = 0.003, 0.001, 0.0001
# The most that rows may differ at all, even with trust. It allows for another chip.
_TOLERANCE_32_BITS, _TOLERANCE_16_BITS = 0.005, 0.08
# Past the first layer, rounding can send one token to other experts. Another token moves its row by more.
_TOLERANCE_OF_A_DEEP_ROW = 0.25
# Below this many bits, quantizing moves a row as far as a similar word does.
_LEAST_BITS_TO_CHECK = 4


class _Mismatch(Exception):
    pass


def _computed(model: Any, settings: Settings, tokens: Tokens, like: Cache | None = None) -> Cache:
    """Lazily, and quantized where `like` is."""
    cache, inputs = settings.new_cache(model), mx.array(tokens.astype(np.int32))[None]
    num_layers = len(Settings().new_cache(model))
    model(inputs, cache=cache[:num_layers])
    if settings.draft_model is not None:
        settings.draft_model(inputs, cache=cache[num_layers:])
    return [settings.quantized(a) if hasattr(b, "bits") else a for a, b in zip(cache, like or cache, strict=True)]


def _shapes(cache: Cache, length: int) -> list[Any]:
    layers = Description(cache, length).layout.layers
    return [(each.kind, dict(each.params), list(each.rows), each.num_children) for each in layers]


def _rows(layer: Any, start: int, end: int) -> list[mx.array] | None:
    """Its keys and values at those positions, as floats. None if it does not hold them all."""
    if is_ring(layer):
        has_wrapped = layer.offset > layer.max_size
        if has_wrapped and start < layer.offset - (layer.max_size - layer.keep):
            return None
        layer = rewound_layer(layer, 0)
        sides = [layer._temporal_order(side) for side in (layer.keys, layer.values)]
        first = layer.offset - sides[0].shape[2]
    elif keeps_all_rows(layer) and layer.keys is not None:
        sides, first = [layer.keys, layer.values], 0
    else:
        return None
    if hasattr(layer, "bits"):
        parts = ([part[:, :, start:end] for part in side] for side in sides)
        return [mx.dequantize(packed, scales, biases, layer.group_size, layer.bits) for packed, scales, biases in parts]
    return [side[:, :, start - first : end - first] for side in sides]


def _differ(
    layer: Any, theirs: Sequence[mx.array], ours: Sequence[mx.array], by_row: bool, least_tolerance: float = 0
) -> bool:
    for given, computed in zip(theirs, ours, strict=True):
        if given.shape != computed.shape:
            return True
        tolerance = _TOLERANCE_32_BITS if computed.dtype.size >= 4 else _TOLERANCE_16_BITS
        tolerance += 4 / 2**layer.bits if hasattr(layer, "bits") else 0
        tolerance = max(tolerance, least_tolerance)
        axes = (1, 3) if by_row else None
        error, size = (
            mx.square(each).sum(axes) for each in (given.astype(mx.float32) - computed, computed.astype(mx.float32))
        )
        if not mx.all(error <= tolerance**2 * size).item():  # Written so that a NaN differs.
            return True
    return False


def _difference(theirs: Sequence[mx.array], ours: Sequence[mx.array]) -> float:
    """Returns the largest distance between two matching arrays, over the size of ours."""
    largest = 0.0
    for given, computed in zip(theirs, ours, strict=True):
        expected = computed.astype(mx.float32)
        error, size = (mx.sqrt(mx.square(each).sum()) for each in (given.astype(mx.float32) - expected, expected))
        largest = max(largest, float(error / mx.maximum(size, mx.finfo(mx.float32).eps)))
    return largest


def _rounding(cache: Cache) -> float:
    """Returns the difference that rounding explains. The coarsest type decides, since float32 state is made from it."""
    named: Any = tree_flatten([layer.state for layer in leaves(cache)])
    types = [array.dtype for _, array in named if isinstance(array, mx.array)]
    if mx.bfloat16 in types:
        return _ROUNDING_BFLOAT16
    return _ROUNDING_FLOAT16 if mx.float16 in types else _ROUNDING_32_BITS


def _check_tokens(model: Any, settings: Settings, tokens: Tokens, cache: Cache) -> float:
    """Raises _Mismatch if a row of the first layer is another token's, and returns how far that layer differs.

    Its rows depend on no other layer, so MLX computes all of them for next to nothing.
    """
    first = cache[0]
    start = max(len(tokens) - (first.max_size - first.keep), 0) if is_ring(first) else 0
    theirs = _rows(first, start, len(tokens))
    ours = theirs and _rows(_computed(model, settings, tokens, cache)[0], start, len(tokens))
    if not theirs or not ours:
        return 0.0
    if _differ(first, theirs, ours, by_row=True):
        raise _Mismatch("its rows are for other tokens")
    return _difference(theirs, ours)


def _doubt_about_tokens(model: Any, settings: Settings, tokens: Tokens, cache: Cache) -> str | None:
    """For the tokens that the first layer has no row of: it computes the layers up to the first that has them all."""
    rows = ((index, _rows(layer, 0, len(tokens))) for index, layer in enumerate(leaves(cache)))
    depth, theirs = next(((index, each) for index, each in rows if each), (0, None))
    if len(tokens) <= _TOKENS_TO_COMPUTE or (theirs and next(leaves(cache)) is cache[0] and not depth):
        return None
    if not theirs or depth >= len(list(leaves(Settings().new_cache(model)))):
        return "no layer holds a row for every token"
    computed = Settings(max_kv_size=None if settings.draft_model else settings.max_kv_size).new_cache(model)
    for start in range(0, len(tokens), _STEP_SIZE):
        model(mx.array(tokens[start : start + _STEP_SIZE].astype(np.int32))[None], cache=computed)
        evaluate(list(leaves(computed))[: depth + 1])  # The later layers are never computed.
    ours = _rows(list(leaves(computed))[depth], 0, len(tokens))
    layer = list(leaves(cache))[depth]
    if not ours or _differ(layer, theirs, ours, by_row=True, least_tolerance=_TOLERANCE_OF_A_DEEP_ROW):
        return f"some rows of layer {depth} seem to be for other tokens"
    return None


def _check_numbers(cache: Cache) -> None:
    for layer in leaves(cache):
        has_rows = is_ring(layer) or keeps_all_rows(layer)  # Other state may hold an infinity as a mask.
        named: Any = tree_flatten(layer.state)
        for array in (array for _, array in named if isinstance(array, mx.array) and array.size):
            if mx.any(~mx.isfinite(array) if has_rows else mx.isnan(array)).item():
                raise _Mismatch("it holds values that are not numbers")


def _compare(model: Any, settings: Settings, tokens: Tokens, cache: Cache) -> float | None:
    """Returns the largest difference of a layer from what the model computes, or None if none can be compared.

    Raises _Mismatch if the model cannot have computed the cache.
    """
    count = min(len(tokens), _TOKENS_TO_COMPUTE)
    computed = _computed(model, settings, tokens[:count], cache)
    if _shapes(computed, count) != _shapes(cache, len(tokens)):
        raise _Mismatch("its layers have other classes, shapes or types")
    differences = []
    for index, (layer, ours) in enumerate(zip(leaves(cache), leaves(computed), strict=True)):
        theirs, expected = _rows(layer, 0, count), _rows(ours, 0, count)
        if count == len(tokens) and hasattr(layer, "cache"):  # Recurrent state, of a prompt that was computed whole.
            theirs, expected = ([each for each in one.cache if each is not None] for one in (layer, ours))
        if theirs and expected:
            if len(theirs) != len(expected) or _differ(layer, theirs, expected, by_row=False):
                raise _Mismatch(f"its first rows differ from what that computes for these tokens, in layer {index}")
            differences.append(_difference(theirs, expected))
    of_first_layer = _check_tokens(model, settings, tokens, cache)
    _check_numbers(cache)
    return max(of_first_layer, *differences) if differences else None


def _origin(model_id: str, settings: str) -> str:
    return hashlib.sha256(repr((model_id, settings)).encode()).hexdigest()


def origin_of(scope: Scope) -> dict[str, str]:
    """Returns the metadata by which an export identifies the model and settings that made it."""
    return {"kvstore_model": _origin(scope.model.id, scope.model.settings), "kvstore_model_name": scope.model.name}


def verified_cache(
    file: CacheFile, tokens: Tokens, model: Any, settings: Settings, scope: Scope, other_ids: list[str], trust: bool
) -> Cache:
    """Returns the file's cache, after checking it against the model.

    Raises InvalidInput for a file that the model did not compute; and, without `trust`, if that cannot be told.
    """
    check_vocabulary(model, tokens)
    cache = file.cache(lambda: _computed(model, settings, np.zeros(2, np.int64)))
    stated = file.metadata.get("kvstore_model")
    if stated in [_origin(each, scope.model.settings) for each in (scope.model.id, *other_ids)]:
        return cache
    Description(cache, len(tokens))  # It refuses a cache of another length.
    maker = file.metadata.get("kvstore_model_name") or file.metadata.get("model")
    subject = f"{file.path}, made by {maker[:200]}," if maker else file.path
    try:
        settings.check(model, cache, len(tokens))
        difference = _compare(model, settings, tokens, cache)
    except (_Mismatch, InvalidInput) as error:
        raise InvalidInput(f"{subject} does not fit {scope.model.name}: {error}") from None
    if trust:
        return cache
    if difference is None:
        doubt: str | None = "it holds no rows from the prompt's start"
    elif any(layer.bits < _LEAST_BITS_TO_CHECK for layer in leaves(cache) if hasattr(layer, "bits")):
        doubt = f"rows of fewer than {_LEAST_BITS_TO_CHECK} bits do not tell similar tokens apart"
    elif difference > _rounding(cache):
        # The maker's name cannot decide: a copy has another, and mlx_lm.cache_prompt leaves out an adapter's.
        doubt = f"its rows differ by {difference:.2%}, as those of a fine-tune, an adapter or another chip would"
    elif stated:
        doubt = "its first rows agree, but it was exported under other weights, settings or code"
    else:
        doubt = _doubt_about_tokens(model, settings, tokens, cache)
    if doubt:
        raise InvalidInput(
            f"{subject} cannot be checked against {scope.model.name}: {doubt}. "
            "If you are sure of it, give --trust, or trust=True"
        )
    return cache
