"""Several prompts' caches as one batch."""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx
from mlx_lm.models import cache as lm

from kvstore.wire.errors import InvalidInput
from kvstore_client.codecs.classes import BatchableQuantizedKVCache
from kvstore_client.generation.checkpoints import State, state_of
from kvstore_client.generation.decoding import Outcome, sample
from kvstore_client.generation.turn import Turn
from kvstore_client.tensors.layers import Cache, leaves, size_of

# A batch pads every turn to the longest. It may add half again to their rows, and this many for each.
_FREE_PADDING_TOKENS = 2048


def make_batchable(cache: Sequence[Any], kv_bits: int | None = None, kv_group_size: int = 64) -> list[Any]:
    """A restored or new prompt cache that BatchGenerator accepts. Use it in place of the one given.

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


def can_batch(turn: Turn) -> bool:
    """For a turn that is on its own cache."""
    conversation = turn.conversation
    return turn.may_join_a_batch and conversation.scope.ranks.all(all(map(_merges, leaves(conversation.cache))))


def padding_is_bearable(turns: Sequence[Turn]) -> bool:
    """A short request beside a long conversation would otherwise take as much memory as that does."""
    lengths = [turn.length for turn in turns]
    return max(lengths) * len(turns) <= sum(lengths) * 3 // 2 + _FREE_PADDING_TOKENS * len(turns)


class Batch:
    """Turns of one model that decode together, on mlx-lm's batch caches.

    A turn's cache moves in when it joins, and a new one is made when it leaves. Each has been prefilled on its
    own, so the only padding is on the left, where the batch's mask hides it.
    """

    def __init__(self, model: Any, quantized: bool) -> None:
        self._model = model
        self.quantized = quantized
        self.turns: list[Turn] = []
        self._cache: Cache = []

    @property
    def nbytes(self) -> int:
        return size_of(self._cache)

    def accepts(self, turn: Turn, joining: Sequence[Turn]) -> bool:
        same_format = turn.is_quantized == self.quantized
        return same_format and padding_is_bearable([*self.turns, *joining, turn])

    def join(self, turns: Sequence[Turn]) -> None:
        self.turns += turns
        caches = []
        for turn in turns:
            conversation = turn.conversation
            conversation.backup.lend(conversation.ids, conversation.cache, turn.runner.check)
            caches.append(make_batchable(conversation.cache))
            conversation.cache = []
        merged = [layers[0].merge(layers) for layers in map(list, zip(*caches, strict=True))]
        if not self._cache:
            self._cache = merged
            return
        for layer, more in zip(self._cache, merged, strict=True):
            layer.extend(more)

    def leave(self, turns: Sequence[Turn]) -> None:
        for turn in turns:
            index = self.turns.index(turn)
            turn.conversation.cache = [layer.extract(index) for layer in self._cache]
        staying = [index for index, turn in enumerate(self.turns) if turn not in turns]
        if staying:
            for layer in self._cache:
                layer.filter(staying)
        else:
            self._cache = []
        self.turns = [self.turns[index] for index in staying]

    def state_of(self, turn: Turn) -> State:
        index = self.turns.index(turn)
        return [
            None if isinstance(layer, lm.BatchKVCache) else state_of([layer.extract(index)])[0]
            for layer in leaves(self._cache)
        ]

    def step(self) -> list[Outcome]:
        """One outcome for each of `turns`."""
        inputs = [turn.next_input() for turn in self.turns]
        logits = self._model(mx.concatenate(inputs)[:, None], cache=self._cache)
        for turn in self.turns:
            turn.length += 1
        return sample(self.turns, inputs, logits[:, -1])
