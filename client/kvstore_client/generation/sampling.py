"""How one request turns logits into tokens."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import mlx.core as mx

Sample = Callable[[mx.array], mx.array]
Processor = Callable[[mx.array, mx.array], mx.array]


class Token(NamedTuple):
    id: int
    logprobs: mx.array
    """Over the whole vocabulary."""
    from_draft: bool = False


def normalized(logits: mx.array) -> mx.array:
    return logits - mx.logsumexp(logits, axis=-1, keepdims=True)


def _seed_of(key: mx.array) -> int:
    """The seed that makes MLX's random state this key."""
    high, low = (int(word) for word in key)
    return high << 32 | low


def _random_key() -> mx.array:
    key: mx.array = mx.random.state[0]  # type: ignore[index]
    return key


class Sampler:
    """With a seed it has a random state of its own, so that other requests' draws do not change its answer."""

    def __init__(
        self, sample: Sample | None = None, processors: Sequence[Processor] | None = None, seed: int | None = None
    ) -> None:
        self._sample = sample or (lambda logprobs: mx.argmax(logprobs, axis=-1))
        self.processors = processors or ()
        self.is_seeded = seed is not None
        self._key = None if seed is None else mx.random.key(seed % 2**64)

    def process(self, tokens: mx.array, logits: mx.array) -> mx.array:
        for processor in self.processors:
            logits = processor(tokens, logits)
        return logits

    def draw(self, logprobs: mx.array) -> mx.array:
        """One token for each row."""
        # mlx-lm's samplers draw from the global state, which can be set only through a seed.
        others = _random_key()
        if self._key is not None:
            mx.random.seed(_seed_of(self._key))
        try:
            tokens = self._sample(logprobs).astype(mx.int32)
        except Exception:
            mx.random.seed(_seed_of(others))  # An error inside a compiled sampler leaves the state unusable.
            raise
        if self._key is not None:
            self._key = _random_key()
            mx.random.seed(_seed_of(others))
        return tokens
