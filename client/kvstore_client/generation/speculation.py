"""Speculative decoding: a draft model proposes some tokens, and the model checks them all in one step."""

import mlx.core as mx
import numpy as np

from kvstore_client.generation.sampling import Token, normalized
from kvstore_client.generation.turn import Turn


def _draft(turn: Turn, known: int, count: int, context: mx.array | None) -> list[mx.array]:
    drafts: list[mx.array] = []
    inputs = turn.inputs(turn.draft_length, known)
    for _ in range(count):
        logits = turn.forward_draft(inputs, known + count)[:, -1]
        if context is not None:
            logits = turn.sampler.process(mx.concatenate([context, *drafts]), logits)
        inputs = turn.sampler.draw(normalized(logits))
        mx.async_eval(inputs)
        drafts.append(inputs)
    return drafts


def speculate(turn: Turn, count: int) -> list[Token]:
    """One round with `count` drafts. Before it and after it, the model's layers hold all tokens but the last."""
    known = turn.length + 1
    context = turn.inputs(0, known) if turn.sampler.processors else None
    last = turn.next_input()
    drafts = _draft(turn, known, count, context)
    logits = turn.forward(mx.concatenate([last, *drafts]), known + count)[0, -(count + 1) :]
    if context is None:
        logprobs = normalized(logits)
        drawn = turn.sampler.draw(logprobs)
    else:
        rows = [
            normalized(turn.sampler.process(mx.concatenate([context, *drafts[:index]]), logits[index : index + 1]))
            for index in range(count + 1)
        ]
        logprobs, drawn = mx.concatenate(rows), mx.concatenate([turn.sampler.draw(row) for row in rows])
    mx.eval(drawn, logprobs, drafts)
    tokens = []
    for index, token in enumerate(np.array(drawn).tolist()):
        agrees = index < count and token == int(drafts[index])
        tokens.append(Token(token, logprobs[index], from_draft=agrees))
        if not agrees:
            break
    turn.reply += [token.id for token in tokens]
    turn.take_back_to(known + len(tokens) - 1)
    return tokens
