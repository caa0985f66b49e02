"""Speculative decoding: a draft model proposes some tokens, and the model checks them all in one step."""

import mlx.core as mx
import numpy as np
from mlx_lm.models.cache import trim_prompt_cache

from kvstore_client.runtime.prefill import forward, forward_draft
from kvstore_client.runtime.sampling import Token, normalized
from kvstore_client.runtime.sequence import Sequence


def _draft(seq: Sequence, known: int, count: int, context: mx.array | None) -> list[mx.array]:
    drafts: list[mx.array] = []
    inputs = seq.inputs(seq.draft_length, known)
    for _ in range(count):
        logits = forward_draft(seq, inputs, known + count)[:, -1]
        if context is not None:
            logits = seq.sampler.process(mx.concatenate([context, *drafts]), logits)
        inputs = seq.sampler.draw(normalized(logits))
        mx.async_eval(inputs)
        drafts.append(inputs)
    return drafts


def _num_drafts(seq: Sequence) -> int:
    """Returns how many tokens to draft. No round crosses a length at which the rows change their kind."""
    assert seq.options
    count, max_tokens = seq.options.num_draft_tokens, seq.options.max_tokens
    if max_tokens >= 0:
        count = min(count, max_tokens - seq.num_replied_before - len(seq.reply))
    for edge in (seq.cold.threshold, seq.cold.float_end if seq.life.is_float else None):
        if edge is not None and seq.length < edge:
            count = min(count, edge - seq.length - 1)
    return count


def speculate(seq: Sequence, last: mx.array) -> list[Token]:
    """Runs one round. Before it and after it, the model's layers hold all tokens but the `last`."""
    known, count, sampler = seq.length + 1, _num_drafts(seq), seq.sampler
    context = seq.inputs(0, known) if sampler.processors else None
    drafts = _draft(seq, known, count, context)
    logits = forward(seq, mx.concatenate([last, *drafts]), known + count)[0, -(count + 1) :]
    if context is None:
        logprobs = normalized(logits)
        drawn = sampler.draw(logprobs)
    else:
        rows = [
            normalized(sampler.process(mx.concatenate([context, *drafts[:index]]), logits[index : index + 1]))
            for index in range(count + 1)
        ]
        logprobs, drawn = mx.concatenate(rows), mx.concatenate([sampler.draw(row) for row in rows])
    mx.eval(drawn, logprobs, drafts)
    tokens = []
    for index, token in enumerate(np.array(drawn).tolist()):
        agrees = index < count and token == int(drafts[index])
        tokens.append(Token(token, logprobs[index], from_draft=agrees))
        if not agrees:
            break
    seq.reply += [token.id for token in tokens]
    take_back_to(seq, known + len(tokens) - 1)
    return tokens


def take_back_to(seq: Sequence, length: int) -> None:
    """Cuts the rows of rejected or unwanted drafts off both models' layers."""
    trim_prompt_cache(seq.cache[: seq.num_layers], seq.length - length)
    trim_prompt_cache(seq.cache[seq.num_layers :], max(seq.draft_length - length, 0))
    seq.length, seq.draft_length = length, min(seq.draft_length, length)
