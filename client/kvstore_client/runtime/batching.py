"""Several prompts' caches as one batch."""

from kvstore_client.caching.checkpoints import LayerState, state_of
from kvstore_client.runtime.decoding import Outcome, next_inputs, sample
from kvstore_client.runtime.memory import has_room
from kvstore_client.runtime.sequence import Sequence
from kvstore_client.tensors.layers import Cache, keeps_all_rows, leaves, size_of

# A batch pads every sequence to the longest. It may add half again to their rows, and this many for each.
_FREE_PADDING_TOKENS = 2048


def can_batch(seq: Sequence) -> bool:
    """Returns whether a sequence that is decoding on its own cache may join a batch now."""
    # A batch changes the last bits, and a seed asks for the same answer each time.
    is_plain = seq.may_batch and seq.feed.may_batch and not (seq.draft or seq.sampler.is_seeded or seq.own_decoding)
    # A model that goes by where its step ends would go by the batch's longest sequence.
    is_independent = seq.spec.rule.threshold is None and seq.cold.is_storable
    is_ready = seq.length > 0 and not seq.life.prefill.planned  # A checkpoint at the prompt's end is taken alone.
    return is_plain and is_independent and is_ready and seq.life.scope.ranks.all(seq.model.can_merge(seq.cache))


def padding_is_bearable(seqs: list[Sequence]) -> bool:
    """Returns False if a short request would take as much memory as a long conversation beside it."""
    lengths = [seq.length for seq in seqs]
    return max(lengths) * len(seqs) <= sum(lengths) * 3 // 2 + _FREE_PADDING_TOKENS * len(seqs)


def _format_of(seq: Sequence) -> tuple[str, bool]:
    return seq.life.scope.model.settings, seq.life.is_float


class Batch:
    """Decodes sequences of one model together, on its library's batch caches.

    A sequence's cache moves in when it joins, and a new one is made when it leaves. Each has been prefilled on its
    own, so the only padding is on the left, where the batch's mask hides it.
    """

    def __init__(self, first: Sequence) -> None:
        """It takes sequences whose rows are of the same format as those of `first`."""
        self._model, self._format = first.model, _format_of(first)
        self._keeps_all_rows = [keeps_all_rows(layer) for layer in leaves(first.cache)]
        self.seqs: list[Sequence] = []
        self._cache: Cache = []

    @property
    def nbytes(self) -> int:
        return size_of(self._cache)

    def accepts(self, seq: Sequence, joining: list[Sequence]) -> bool:
        """Returns whether the sequence fits beside those that are in the batch and those that are `joining` it."""
        seqs = [*self.seqs, *joining, seq]
        if _format_of(seq) != self._format or not padding_is_bearable(seqs):
            return False
        # Joining and leaving copy the caches, each padded to the longest.
        own_bytes = [size_of(each.cache) for each in (*joining, seq)]
        largest = max(*own_bytes, self.nbytes // max(len(self.seqs), 1))
        return seq.life.scope.ranks.all(has_room(largest * len(seqs)))

    def join(self, seqs: list[Sequence]) -> None:
        """Merges the sequences' caches into the batch's."""
        self.seqs += seqs
        merged = self._model.merge([seq.life.release() for seq in seqs], [seq.length for seq in seqs])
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
            None if has_no_state else state_of([layer.extract(index)])[0]
            for layer, has_no_state in zip(leaves(self._cache), self._keeps_all_rows, strict=True)
        ]

    def step(self) -> list[Outcome]:
        """Decodes one token of each sequence, and returns their outcomes in order."""
        inputs = next_inputs(self.seqs)
        logits = self._model.forward_batch([seq.feed for seq in self.seqs], inputs, self._cache)
        for seq in self.seqs:
            seq.length += 1
        return sample(self.seqs, inputs, logits[:, -1], self._cache)
