"""Our own cache classes. They let restored and quantized caches join a batch."""

from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx
from mlx_lm.models import cache as lm

from kvstore.wire.errors import InvalidInput

Quantized = tuple[mx.array, ...]


class ShortRotatingKVCache(lm.RotatingKVCache):  # type: ignore[misc]
    """Acts as a ring buffer that is past its window and yet holds fewer rows. It fills up by appending."""

    offset: int

    @property
    def _is_short(self) -> bool:
        return self.keys is not None and self.keys.shape[2] < min(self.offset, self.max_size)

    def size(self) -> int:
        size: int = self.keys.shape[2] if self._is_short else super().size()
        return size

    def is_trimmable(self) -> bool:
        return not self._is_short and bool(super().is_trimmable())

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> Any:
        return self._update_concat(keys, values) if self._is_short else super().update_and_fetch(keys, values)

    def make_mask(self, *args: Any, **kwargs: Any) -> Any:
        if not self._is_short:
            return super().make_mask(*args, **kwargs)
        young = lm.RotatingKVCache(self.max_size, self.keep)
        young.offset = young._idx = self.size()
        return young.make_mask(*args, **kwargs)


class BatchableQuantizedKVCache(lm.QuantizedKVCache):  # type: ignore[misc]
    """Adds the `size` and `merge` that a QuantizedKVCache needs to join a batch."""

    def size(self) -> int:
        return int(self.offset)

    @classmethod
    def merge(cls, caches: Sequence[Any]) -> "BatchQuantizedKVCache":
        """Returns one left-padded batch of the caches, which must be quantized alike."""
        return BatchQuantizedKVCache.merge(caches)


def _check_alike(caches: Sequence[Any]) -> None:
    formats = {(getattr(cache, "bits", None), getattr(cache, "group_size", None)) for cache in caches}
    if len(formats) > 1:
        names = sorted(f"{bits} bits in groups of {size}" if bits else "unquantized" for bits, size in formats)
        raise InvalidInput(f"one batch cannot hold both {' and '.join(names)}")


class BatchQuantizedKVCache(lm.BatchKVCache):  # type: ignore[misc]
    """Holds a batch of caches whose rows stay quantized.

    It is left-padded like its base class, whose masks, padding and trimming it keeps.
    """

    keys: Any
    values: Any
    offset: mx.array
    left_padding: mx.array
    _idx: int
    _right_padding: mx.array | None

    def __init__(self, left_padding: list[int], group_size: int = 64, bits: int = 8) -> None:
        super().__init__(left_padding)
        self.group_size, self.bits = group_size, bits

    def _apply(self, change: Callable[[mx.array], mx.array]) -> tuple[Quantized, Quantized]:
        return tuple(map(change, self.keys)), tuple(map(change, self.values))

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[Quantized, Quantized]:
        """Quantizes and appends the new rows, and returns all the keys and values so far."""
        new = [tuple(mx.quantize(rows, group_size=self.group_size, bits=self.bits)) for rows in (keys, values)]
        start, end = self._idx, self._idx + keys.shape[2]
        if self.keys is None:
            self.keys, self.values = (tuple(part[:, :, :0] for part in side) for side in new)
        if end > self.keys[0].shape[2]:
            growth = -(-(end - start) // self.step) * self.step
            self.keys, self.values = self._apply(lambda part: _pad_rows(part[:, :, :start], 0, growth))
        for buffer, part in zip((*self.keys, *self.values), (*new[0], *new[1]), strict=True):
            buffer[:, :, start:end] = part
        self._idx, self.offset = end, self.offset + (end - start)
        return self.keys_and_values()

    def keys_and_values(self) -> tuple[Quantized, Quantized]:
        """Returns the filled rows of the keys and of the values, each as (packed, scales, biases)."""
        return self._apply(lambda part: part[:, :, : self._idx])

    def finalize(self) -> None:
        """Turns the right padding of a prefill into left padding."""
        padding, self._right_padding = self._right_padding, None
        if padding is not None:
            self.keys, self.values = self._apply(lambda part: lm.dynamic_roll(part, padding[:, None], axis=2))
            self.offset, self.left_padding = self.offset - padding, self.left_padding + padding

    @property
    def state(self) -> tuple[Any, ...]:
        return self.keys, self.values, self.offset, self.left_padding, self._idx, self.group_size, self.bits

    @state.setter
    def state(self, state: tuple[Any, ...]) -> None:
        self.keys, self.values, self.offset, self.left_padding, self._idx, self.group_size, self.bits = state
        self._right_padding = None

    @property
    def nbytes(self) -> int:
        return 0 if self.keys is None else sum(part.nbytes for part in (*self.keys, *self.values))

    def filter(self, batch_indices: Any) -> None:
        """Keeps only the sequences at `batch_indices`, and drops the padding that they all share."""
        self.offset, self.left_padding = self.offset[batch_indices], self.left_padding[batch_indices]
        if self.keys is not None:
            spare = min(int(self.left_padding.min()), self._idx)
            self.keys, self.values = self._apply(lambda part: part[batch_indices][:, :, spare:])
            self._idx, self.left_padding = self._idx - spare, self.left_padding - spare

    def extend(self, other: "BatchQuantizedKVCache") -> None:
        """Appends the sequences of another batch, which must be quantized alike."""
        _check_alike([self, other])
        self._join([self, other])

    def _join(self, batches: Sequence["BatchQuantizedKVCache"]) -> None:
        """Becomes all the batches, aligned on their last row."""
        end = max(batch._idx for batch in batches)
        model = next((batch for batch in batches if batch.keys is not None), None)

        def aligned(batch: BatchQuantizedKVCache, side: str, index: int) -> mx.array:
            if batch.keys is not None:
                return _pad_rows(getattr(batch, side)[index][:, :, : batch._idx], end - batch._idx, 0)
            like = getattr(model, side)[index]
            return mx.zeros((batch.offset.size, like.shape[1], end, like.shape[3]), like.dtype)

        if model:
            self.keys, self.values = [
                tuple(mx.concatenate([aligned(batch, side, index) for batch in batches]) for index in range(3))
                for side in ("keys", "values")
            ]
        self.left_padding = mx.concatenate([batch.left_padding + (end - batch._idx) for batch in batches])
        self.offset, self._idx = mx.concatenate([batch.offset for batch in batches]), end

    def extract(self, idx: int) -> BatchableQuantizedKVCache:
        """Returns a copy of one sequence's cache, without its padding."""
        cache = BatchableQuantizedKVCache(self.group_size, self.bits)
        if self.keys is not None:
            start = int(self.left_padding[idx])
            cache.keys, cache.values = self._apply(lambda part: mx.contiguous(part[idx][None, :, start : self._idx]))
            cache.offset = cache.keys[0].shape[2]
        return cache

    @classmethod
    def merge(cls, caches: Sequence[Any]) -> "BatchQuantizedKVCache":
        """Returns one left-padded batch of the caches, which must be quantized alike."""
        _check_alike(caches)
        singles = [cls([0], cache.group_size, cache.bits) for cache in caches]
        for single, cache in zip(singles, caches, strict=True):
            single.keys, single.values, single._idx = cache.keys, cache.values, cache.offset
            single.offset = mx.array([cache.offset])
        singles[0]._join(singles)
        return singles[0]


def _pad_rows(part: mx.array, before: int, after: int) -> mx.array:
    return mx.pad(part, [(0, 0), (0, 0), (before, after), (0, 0)])
