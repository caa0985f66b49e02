"""Runs a sequence's tokens through its model and its draft model, and takes the steps of its prefill."""

import dataclasses
import logging
import time

import mlx.core as mx
import numpy as np

from kvstore.wire.errors import InvalidInput
from kvstore.wire.limits import MIB
from kvstore_client.caching.cold_run import ColdRun
from kvstore_client.caching.parking import Parkable
from kvstore_client.caching.scope import TOKENS_TO_MEASURE
from kvstore_client.models.protocol import Model
from kvstore_client.models.step_rules import StepRule
from kvstore_client.runtime.sequence import Sequence
from kvstore_client.tensors import layers
from kvstore_client.tensors.layers import Cache
from kvstore_client.tensors.room import room_for

log = logging.getLogger("kvstore_client")

_POOL_BYTES = 64 * MIB
_TOKENS_OF_AN_OPENER = 16
"""With so few left, a save would only delay the first token."""


def trim_pool(cache: Cache) -> None:
    """Empties MLX's pool of buffers, most of which fit no later step, once it is large.

    It may hold one copy of the recurrent state, which every step writes to new buffers of the same sizes.
    """
    state = [layer for layer in layers.leaves(cache) if not (layers.keeps_all_rows(layer) or layers.is_ring(layer))]
    if mx.get_cache_memory() > _POOL_BYTES + layers.size_of(state):
        mx.clear_cache()


def plan_steps(seq: Sequence, step_size: int) -> None:
    """Gives a new sequence its feed, and works out its cold run."""
    prompt, ahead = seq.prompt, seq.ahead
    computes = not (ahead and ahead.only_restores)
    if computes:
        seq.feed = seq.model.feed(prompt.tokens, prompt.ids, prompt.media)
        if seq.feed.ids is None:
            rule = StepRule(unstorable="the model takes this prompt in one piece")
            seq.spec = dataclasses.replace(seq.spec, rule=rule)
        else:
            seq.prompt = dataclasses.replace(prompt, ids=seq.feed.ids)
    spec, has_reply = seq.spec, seq.options is not None
    seq.cold = ColdRun.of(spec.rule, spec.settings, spec.new_cache(), step_size, len(prompt.ids), has_reply)
    if ahead:
        needs_whole_steps = computes and seq.cold.is_past_threshold  # Those would keep a request waiting.
        ahead.length = 0 if needs_whole_steps else seq.cold.last_boundary(seq.prompt.ids, ahead.length)


def attach_models(seq: Sequence) -> None:
    """Readies a sequence whose cache has been opened for its first step."""
    seq.length = seq.draft_length = len(seq.life.conversation.ids)
    if seq.ahead and seq.ahead.only_restores:
        seq.ahead.length = 0
        return
    if seq.draft and seq.prompt.media is not None:
        raise InvalidInput("speculative decoding does not take images or input_embeddings")
    seq.feed.begin(seq.length)
    seq.own_decoding, seq.own_tokens = seq.feed.own_decoding(), None
    if seq.options is None:  # It ends in a checkpoint that needs no copy.
        seq.life.prefill.planned.pop(len(seq.prompt.ids), None)
    if seq.draft:
        seq.draft_feed, seq.num_layers = (
            seq.draft.feed(seq.prompt.tokens, seq.prompt.ids, None),
            len(seq.model.new_cache()),
        )
        if not seq.speculates:
            log.info("generating without the draft model: these caches cannot take back a rejected draft")


def forward(seq: Sequence, tokens: mx.array, room: int) -> mx.array:
    """Adds the next tokens to the model's layers, which get room for `room` tokens, and returns their logits."""
    cache = seq.cache[: seq.num_layers]
    with room_for(cache, room):
        logits = seq.feed.forward(tokens, seq.length, cache)
    seq.length += len(tokens)
    return logits


def forward_draft(seq: Sequence, tokens: mx.array, room: int) -> mx.array:
    """Adds the next tokens to the draft model's layers, and returns their logits."""
    assert seq.draft_feed
    cache = seq.cache[seq.num_layers :]
    with room_for(cache, room):
        logits = seq.draft_feed.forward(tokens, seq.draft_length, cache)
    seq.draft_length += len(tokens)
    return logits


def catch_draft_up(seq: Sequence) -> None:
    """Gives the draft model the tokens that it has not seen, so that all layers are of one length."""
    while seq.draft_feed and seq.draft_length < seq.length:
        # A reply is fed token by token where steps matter, as it would have been to a draft that was in use.
        end = min(seq.cold.step_end(seq.draft_length, is_float=False), seq.length)
        forward_draft(seq, seq.inputs(seq.draft_length, end), seq.length)
        layers.drop_fronts(seq.cache)
        layers.evaluate(seq.cache[seq.num_layers :])


def quantize_if_due(seq: Sequence) -> None:
    """Quantizes the sequence's cache if a cold run would at this length."""
    if seq.life.is_due_for_quantizing(seq.length):
        catch_draft_up(seq)
        seq.life.quantize_if_due(seq.ids())


def next_step_end(seq: Sequence) -> int:
    """Returns the length that the next step of the prefill will reach."""
    furthest = min(seq.cold.step_end(seq.length, seq.life.is_float), seq.prefill_end)
    if seq.ahead:
        furthest = min(furthest, seq.length + seq.ahead.step_tokens)
    return seq.feed.step_end(seq.length, seq.life.prefill.step_end(furthest))


def prefill_step(seq: Sequence) -> Parkable[None]:
    """Computes one step, and returns what is to be sent before the next."""
    life, started = seq.life, time.monotonic()
    start, end = seq.length, next_step_end(seq)
    will_quantize = life.is_due_for_quantizing(seq.prefill_end)
    room = max(seq.cold.float_end or 0, end) if will_quantize else len(seq.prompt.ids)
    inputs = seq.inputs(start, end)
    seq.progress.step_end = end
    forward(seq, inputs, room)
    if seq.draft_feed:
        forward_draft(seq, inputs, room)
    life.prefill.complete_step(end)
    seq.progress.done = end
    seconds = time.monotonic() - started
    life.scope.note_prefill(start, end, seconds)
    if seq.ahead:
        seq.ahead.note_step(end - start, seconds)
    quantize_if_due(seq)
    trim_pool(seq.cache)
    return life.prefill.send(seconds, end + _TOKENS_OF_AN_OPENER >= seq.prefill_end, will_quantize and life.is_float)


def trace(model: Model, cache: Cache, num_tokens: int) -> None:
    """Runs a model's Python on an empty cache, for a prompt of zeros. MLX computes nothing until it is asked to."""
    tokens = np.zeros(num_tokens + 1, np.int64)
    feed = model.feed(tokens, tokens, None)
    feed.begin(0)
    if feed.ids is not None:
        feed.forward(mx.zeros(num_tokens, mx.int32), 0, cache)


def measure_speed(seq: Sequence) -> None:
    """Times the prefill of a few tokens, on a cache of their own."""
    started, cache = time.monotonic(), seq.model.new_cache()
    trace(seq.model, cache, TOKENS_TO_MEASURE)
    layers.evaluate(cache)
    scope = seq.life.scope
    scope.link.prefill_speeds[scope.model.id] = TOKENS_TO_MEASURE / (time.monotonic() - started)
