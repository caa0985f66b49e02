"""Several prompts' caches as one batch."""

from collections.abc import Iterable
from typing import Any

import mlx.core as mx
from mlx_lm.models import cache as lm

from kvstore.wire.errors import InvalidInput
from kvstore_client.caching.checkpoints import LayerState, state_of
from kvstore_client.codecs.classes import BatchableQuantizedKVCache
from kvstore_client.models.protocol import Model
from kvstore_client.runtime.decoding import Outcome, next_input, sample
from kvstore_client.runtime.sequence import Sequence
from kvstore_client.tensors.layers import Cache, leaves, size_of

# A batch pads every sequence to the longest. It may add half again to their rows, and this many for each.
_FREE_PADDING_TOKENS = 2048


def make_batchable(cache: Iterable[Any], kv_bits: int | None = None, kv_group_size: int = 64) -> list[Any]:
    """Returns a restored or new prompt cache in a form that BatchGenerator accepts. Use it in place of the one given.

    With `kv_bits`, plain layers are quantized first, as mlx-lm would quantize them.
    """
    layers = []
    for layer in cache:
        if kv_bits and type(layer) is lm.KVCache:
            layer = layer.to_quantized(group_size=kv_group_size, bits=kv_bits)
        if type(layer) is lm.QuantizedKVCache:
            batchable = BatchableQuantizedKVCache()
            batchable.__dict__ = dict(vars(layer))
            layer = batchable
        elif type(layer) is lm.CacheList:
            layer = lm.CacheList(*make_batchable(layer.caches))
        if not hasattr(layer, "merge"):
            raise InvalidInput(f"mlx-lm cannot batch a {type(layer).__name__}")
        layers.append(layer)
    return layers


def _merges(layer: Any) -> bool:
    if isinstance(layer, lm.RotatingKVCache) and layer.keep:
        return False  # mlx-lm's batch would overwrite the rows that it keeps.
    if type(layer) is lm.ArraysCache and any(slot is None for slot in layer.cache):
        return False
    is_unused = getattr(layer, "keys", ...) is None
    return not is_unused and (hasattr(layer, "merge") or type(layer) is lm.QuantizedKVCache)


def can_batch(seq: Sequence) -> bool:
    """Returns whether a sequence that is decoding on its own cache may join a batch now."""
    # A batch changes the last bits, and a seed asks for the same answer each time.
    is_plain = seq.may_batch and seq.feed.may_batch and not (seq.draft or seq.sampler.is_seeded)
    # A model that goes by where its step ends would go by the batch's longest sequence.
    is_independent = seq.spec.rule.threshold is None and seq.cold.is_storable
    is_ready = seq.length > 0 and not seq.life.prefill.planned  # A checkpoint at the prompt's end is taken alone.
    return is_plain and is_independent and is_ready and seq.life.scope.ranks.all(all(map(_merges, leaves(seq.cache))))


def padding_is_bearable(seqs: list[Sequence]) -> bool:
    """Returns False if a short request would take as much memory as a long conversation beside it."""
    lengths = [seq.length for seq in seqs]
    return max(lengths) * len(seqs) <= sum(lengths) * 3 // 2 + _FREE_PADDING_TOKENS * len(seqs)


class Batch:
    """Decodes sequences of one model together, on mlx-lm's batch caches.

    A sequence's cache moves in when it joins, and a new one is made when it leaves. Each has been prefilled on its
    own, so the only padding is on the left, where the batch's mask hides it.
    """

    def __init__(self, model: Model, is_float: bool) -> None:
        self._model, self._is_float = model, is_float
        self.seqs: list[Sequence] = []
        self._cache: Cache = []

    @property
    def nbytes(self) -> int:
        return size_of(self._cache)

    def accepts(self, seq: Sequence, joining: list[Sequence]) -> bool:
        """Returns whether the sequence fits beside those that are in the batch and those that are `joining` it."""
        return seq.life.is_float == self._is_float and padding_is_bearable([*self.seqs, *joining, seq])

    def join(self, seqs: list[Sequence]) -> None:
        """Merges the sequences' caches into the batch's."""
        self.seqs += seqs
        caches = [make_batchable(seq.life.release_to_batch()) for seq in seqs]
        merged = [layers[0].merge(layers) for layers in map(list, zip(*caches, strict=True))]
        if not self._cache:
            self._cache = merged
            return
        for layer, more in zip(self._cache, merged, strict=True):
            layer.extend(more)

    def leave(self, seqs: list[Sequence]) -> None:
        """Gives each of the sequences a cache of its own again."""
        for seq in seqs:
            index = self.seqs.index(seq)
            seq.life.conversation.cache = [layer.extract(index) for layer in self._cache]
        staying = [index for index, seq in enumerate(self.seqs) if seq not in seqs]
        if staying:
            for layer in self._cache:
                layer.filter(staying)
        else:
            self._cache = []
        self.seqs = [self.seqs[index] for index in staying]

    def state_of(self, seq: Sequence) -> list[LayerState]:
        """Copies one sequence's windows and recurrent state out of the batch, lazily."""
        index = self.seqs.index(seq)
        return [
            None if isinstance(layer, lm.BatchKVCache) else state_of([layer.extract(index)])[0]
            for layer in leaves(self._cache)
        ]

    def step(self) -> list[Outcome]:
        """Decodes one token of each sequence, and returns their outcomes in order."""
        inputs = [next_input(seq) for seq in self.seqs]
        logits = self._model.forward_batch([seq.feed for seq in self.seqs], mx.concatenate(inputs), self._cache)
        for seq in self.seqs:
            seq.length += 1
        return sample(self.seqs, inputs, logits[:, -1], self._cache)
