"""One step of decoding, for a sequence on its own cache or for several on a batch's."""

from typing import cast

import mlx.core as mx

from kvstore_client.runtime.prefill import catch_draft_up, forward, quantize_if_due, trim_pool
from kvstore_client.runtime.sampling import Token, normalized
from kvstore_client.runtime.sequence import Drawn, Sequence
from kvstore_client.runtime.speculation import speculate
from kvstore_client.tensors.layers import Cache

_TOKENS_BETWEEN_POOL_CLEARS = 256
_STEPS_BETWEEN_EVALUATIONS = 16

Outcome = list[Token] | Exception
"""A sequence's new tokens, or what its step raised."""


def next_input(seq: Sequence) -> mx.array:
    """Returns what the next step feeds to the model: the token that was drawn, or what the prefill has left."""
    return seq.drawn.token if seq.drawn else seq.inputs(seq.length, max(seq.length + 1, len(seq.prompt.ids)))


def next_inputs(seqs: list[Sequence]) -> mx.array:
    """Returns a batch's next tokens. While nobody joins or leaves, those are the very array that it has drawn."""
    drawn = seqs[0].drawn.tokens if seqs[0].drawn else None
    is_same_batch = all(
        seq.drawn and seq.drawn.tokens is drawn and seq.drawn.row == row for row, seq in enumerate(seqs)
    )
    if drawn is not None and is_same_batch and len(drawn) == len(seqs):
        return drawn
    return mx.concatenate([next_input(seq) for seq in seqs])


def _processed(seq: Sequence, fed: mx.array, logits: mx.array) -> mx.array:
    """Applies the logits processors. As on a cold run, they see the whole prompt."""
    if not seq.sampler.processors:
        return logits
    earlier = seq.inputs(0, seq.length - len(fed)) if seq.context is None else seq.context
    seq.context = mx.concatenate([earlier, fed])
    return seq.sampler.process(seq.context, logits)


def _draw(seqs: list[Sequence], logprobs: mx.array, errors: dict[int, Exception]) -> mx.array:
    """Returns each sequence's next token. One whose sampler fails gets any token, and an entry in `errors`."""
    if all(seq.sampler.is_greedy for seq in seqs):
        return mx.argmax(logprobs, axis=-1).astype(mx.int32)
    tokens = []
    for index, seq in enumerate(seqs):
        try:
            tokens.append(seq.sampler.draw(logprobs[index : index + 1] if len(seqs) > 1 else logprobs))
        except Exception as error:
            errors[index] = error
            tokens.append(mx.zeros(1, mx.int32))
    return mx.concatenate(tokens)


def _as_tokens(fed: list[Drawn | None]) -> list[list[Token]]:
    """Returns each sequence's token, if it has one. An array that several were drawn in is read only once."""
    arrays = {id(drawn.tokens): drawn.tokens for drawn in fed if drawn}
    ids = {key: cast(list[int], array.tolist()) for key, array in arrays.items()}
    return [[Token(ids[id(drawn.tokens)][drawn.row], drawn.logprobs)] if drawn else [] for drawn in fed]


def sample(seqs: list[Sequence], inputs: mx.array, logits: mx.array, cache: Cache) -> list[Outcome]:
    """Draws each sequence's next token from its row of the logits, and returns the token that was just fed.

    The device thus works on the next token while the caller handles this one. A sequence's first step returns none.
    `inputs` are the tokens that were fed: one for each sequence, or any number for a lone one.
    """
    errors: dict[int, Exception] = {}
    if any(seq.sampler.processors for seq in seqs):
        rows = [logits[index : index + 1] for index in range(len(seqs))]
        for index, seq in enumerate(seqs):
            try:
                rows[index] = _processed(seq, inputs[index : index + 1] if len(seqs) > 1 else inputs, rows[index])
            except Exception as error:
                errors[index] = error
        logits = mx.concatenate(rows)
    logprobs = normalized(logits)
    fed, drawn_tokens = [seq.drawn for seq in seqs], _draw(seqs, logprobs, errors)
    # A batch's rows are cut out only if someone reads them. A lone one may be read on another thread.
    rows = list(logprobs) if len(seqs) > 1 else [logprobs.squeeze(0)]
    for index, seq in enumerate(seqs):
        seq.drawn = Drawn(drawn_tokens, index, rows[index])
    if mx.default_device() == mx.cpu:
        # A buffer that the last step is still reading would be copied, not updated. Metal bounds the work in
        # flight by its bytes, and so those copies too. The CPU bounds it only by the number of operations.
        mx.eval([drawn.tokens for drawn in fed if drawn])
    mx.async_eval(drawn_tokens, logprobs if len(seqs) > 1 else rows[0])
    if seqs[0].length % _STEPS_BETWEEN_EVALUATIONS == 0:
        # What no logits depend on, such as a batch's offsets in a layer without RoPE, would stay lazy and grow.
        mx.async_eval([layer.state for layer in cache])
    outcomes: list[Outcome] = []
    for index, (seq, tokens) in enumerate(zip(seqs, _as_tokens(fed), strict=True)):
        seq.reply += [token.id for token in tokens]
        outcomes.append(errors.get(index, tokens))
    if len(seqs[0].reply) % _TOKENS_BETWEEN_POOL_CLEARS == 1:
        trim_pool(cache)
    return outcomes


def _decode_in_its_own_way(seq: Sequence) -> list[Token]:
    assert seq.own_decoding
    if seq.own_tokens is None:
        seq.own_tokens = seq.own_decoding(seq.life.release())
    tokens = next(seq.own_tokens)
    seq.reply += tokens
    return [Token(token, mx.zeros(0)) for token in tokens]


def decode_alone(seq: Sequence) -> list[Token]:
    """Computes a sequence's next tokens in place, on its own cache."""
    if seq.own_decoding:
        return _decode_in_its_own_way(seq)
    if seq.speculates:
        tokens = speculate(seq, next_input(seq))
    else:
        fed = next_input(seq)
        (outcome,) = sample([seq], fed, forward(seq, fed, seq.length + len(fed))[:, -1], seq.cache)
        if isinstance(outcome, Exception):
            raise outcome
        tokens = outcome
    quantize_if_due(seq)
    if seq.life.prefill.planned:
        catch_draft_up(seq)
    seq.life.after_decoding_alone(seq.length)
    return tokens
