"""How one request turns logits into tokens."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import mlx.core as mx

from kvstore_client.models.protocol import Sample

Processor = Callable[[mx.array, mx.array], mx.array]


class Token(NamedTuple):
    """Holds one token of a reply."""

    id: int
    logprobs: mx.array
    """Over the whole vocabulary."""
    from_draft: bool = False


def normalized(logits: mx.array) -> mx.array:
    """Returns the log-probabilities."""
    return logits - mx.logsumexp(logits, axis=-1, keepdims=True)


def _swap_random_state(key: mx.array) -> mx.array:
    """Makes a key MLX's random state, and returns the one before. Neither is read, which would wait for the device."""
    state = mx.random.state[0]  # type: ignore[index]
    earlier = mx.array(state)
    state[:] = key
    return earlier


class Sampler:
    """Draws one request's tokens. With a seed it has a random state of its own, which no other request's draws move."""

    def __init__(
        self,
        sample: Sample | None = None,
        processors: Sequence[Processor] | None = None,
        seed: int | None = None,
        sample_at: Callable[[mx.array, int], mx.array] | None = None,
    ) -> None:
        """`sample_at` is a seeded sampler that is told the token's position in the reply, and keeps no state."""
        self._sample_at, self._position = sample_at, 0
        self._sample = sample or (lambda logprobs: mx.argmax(logprobs, axis=-1))
        self.is_greedy = sample is None and sample_at is None
        self.processors = processors or ()
        self.is_seeded = seed is not None
        self._key = self._key_before = None if seed is None else mx.random.key(seed % 2**64)

    def process(self, tokens: mx.array, logits: mx.array) -> mx.array:
        """Applies the logits processors, which see all the tokens so far."""
        for processor in self.processors:
            logits = processor(tokens, logits)
        return logits

    def draw(self, logprobs: mx.array) -> mx.array:
        """Returns one token for each row, lazily."""
        if self._sample_at:
            self._position += 1
            return self._sample_at(logprobs, self._position - 1).astype(mx.int32)
        # mlx-lm's samplers draw from the global state.
        others = mx.random.state[0] if self._key is None else _swap_random_state(self._key)  # type: ignore[index]
        try:
            tokens = self._sample(logprobs).astype(mx.int32)
        except Exception:
            high, low = (int(word) for word in others)
            mx.random.seed(high << 32 | low)  # An error inside a compiled sampler leaves the state unusable.
            raise
        if self._key is not None:
            self._key_before, self._key = self._key, _swap_random_state(others)
            mx.async_eval(others)  # Or it would grow by one lazy copy a token.
        return tokens

    def undo_draw(self) -> None:
        """Makes the next draw repeat the last one, whose token was never used."""
        self._key, self._position = self._key_before, self._position - 1
