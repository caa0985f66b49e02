"""Runs one prompt cold, and again with stops at which its cache goes through the store."""

import random
import uuid

import mlx.core as mx

from kvstore.wire.errors import InvalidInput

STEP = 32
_DECODED = [11, 12, 13]


class OnePiece(Exception):
    """mlx-vlm allows this model no prefill steps, so there is nothing to resume."""


def random_tokens(length, seed):
    return random.Random(seed).choices(range(20, 100), k=length)


def _prefill(sequence, end):
    while sequence.length < end:
        sequence.prefill(min(STEP, end - sequence.length))


def _answer(sequence, length, reply=_DECODED):
    """Returns the logits after the prompt's last token and after each token of the reply."""
    _prefill(sequence, length - 1)
    logits = mx.stack([sequence.take_last_token(), *map(sequence.decode, reply)])
    mx.eval(logits)
    return logits


def distance(ours, theirs):
    """Returns the largest difference, as a share of the logits' spread. Logits that are masked do not count."""
    masked = mx.isneginf(theirs)
    ours, theirs = mx.where(masked, 0, ours), mx.where(masked, 0, theirs)
    return (mx.abs(ours - theirs).max() / (theirs.max() - theirs.min())).item()


class Comparison:
    """The runs of one model. `sequence_class` is its library's, from `sequences`."""

    def __init__(self, model, sequence_class, client):
        self._model, self._sequence_class, self._client = model, sequence_class, client
        self.refusal = ""

    def cold(self, prompt):
        sequence = self._sequence_class(self._model, prompt)
        if not sequence.takes_steps:
            raise OnePiece
        return _answer(sequence, len(prompt))

    def at_odd_positions(self, prompt):
        """Resumes from within another prompt's prefill, from the end of a reply, and just before the last step."""
        length, stop = len(prompt), len(prompt) // 4 | 1
        cache = self._checkpoint(prompt, None, 0, stop)
        reply_start, reply_end = length - 16, length - 11
        earlier = self._sequence_class(self._model, prompt[:reply_start], cache, stop)
        _answer(earlier, reply_start, prompt[reply_start:reply_end])
        cache = self._through_store(prompt, reply_end, earlier.cache)
        cache = self._checkpoint(prompt, cache, reply_end, length - 2)
        return _answer(self._sequence_class(self._model, prompt, cache, length - 2), length)

    def on_the_grid(self, prompt):
        """Resumes at the cold run's first and last whole steps, each time from another prompt's prefill."""
        last = (len(prompt) - 1) // STEP * STEP
        cache = self._checkpoint(prompt, self._checkpoint(prompt, None, 0, STEP), STEP, last)
        return _answer(self._sequence_class(self._model, prompt, cache, last), len(prompt))

    def _checkpoint(self, prompt, cache, start, end):
        """Returns the stored cache of a prompt of another length, which parts from this one at `end`."""
        other = self._sequence_class(self._model, prompt[:end] + random_tokens(9, end), cache, start)
        _prefill(other, end)
        return self._through_store(prompt, end, other.cache)

    def _through_store(self, prompt, length, cache):
        """Saves and restores a cache. A stranger's prompt runs in between, to upset any state on the model."""
        store = self._client.for_id(uuid.uuid4().hex)
        try:
            saved = store.put(prompt[:length], cache)
        except InvalidInput as error:
            saved, self.refusal = None, str(error).partition(";")[0]
        _answer(self._sequence_class(self._model, random_tokens(5, length)), 5, reply=[])
        if saved is None:  # A worker may still go on with it.
            return cache
        hit = store.get(prompt, length=length)
        assert hit.length == length, f"{saved} was not restored: {hit.reason}"
        return hit.cache
