"""One step of decoding, for a turn on its own cache or for several on a batch's."""

from collections.abc import Sequence

import mlx.core as mx

from kvstore_client.generation.sampling import Token, normalized
from kvstore_client.generation.speculation import speculate
from kvstore_client.generation.turn import Drawn, Turn

_TOKENS_BETWEEN_POOL_CLEARS = 256

Outcome = list[Token] | Exception
"""A turn's new tokens, or what its own sampler or logits processors raised."""


def sample(turns: Sequence[Turn], inputs: Sequence[mx.array], logits: mx.array) -> list[Outcome]:
    """Draws each turn's next token from its row of the logits, and returns the token that was just fed.

    The device thus works on the next token while the caller handles this one. A turn's first step returns none.
    """
    errors: dict[int, Exception] = {}
    if any(turn.sampler.processors for turn in turns):
        rows = [logits[index : index + 1] for index in range(len(turns))]
        for index, turn in enumerate(turns):
            try:
                rows[index] = turn.processed(inputs[index], rows[index])
            except Exception as error:
                errors[index] = error
        logits = mx.concatenate(rows)
    logprobs = normalized(logits)
    fed = [turn.drawn for turn in turns]
    for index, turn in enumerate(turns):
        row = logprobs[index : index + 1] if len(turns) > 1 else logprobs
        try:
            turn.drawn = Drawn(turn.sampler.draw(row), row.squeeze(0))
        except Exception as error:
            errors[index] = error
    if mx.default_device() == mx.cpu:
        # A buffer that the last step is still reading would be copied, not updated. Metal bounds the work in
        # flight by its bytes, and so those copies too. The CPU bounds it only by the number of operations.
        mx.eval([drawn for drawn in fed if drawn])
    mx.async_eval([turn.drawn for turn in turns])
    outcomes: list[Outcome] = []
    for index, (turn, drawn) in enumerate(zip(turns, fed, strict=True)):
        tokens = [Token(int(drawn.token), drawn.logprobs)] if drawn else []
        turn.reply += [token.id for token in tokens]
        outcomes.append(errors.get(index, tokens))
    if len(turns[0].reply) % _TOKENS_BETWEEN_POOL_CLEARS == 1:
        mx.clear_cache()
    return outcomes


def decode_alone(turn: Turn, max_tokens: int, num_draft_tokens: int) -> list[Token]:
    """The turn's next tokens, computed in place. A negative `max_tokens` is no limit."""
    if turn.speculates:
        left = num_draft_tokens if max_tokens < 0 else max_tokens - len(turn.reply)
        tokens = speculate(turn, min(num_draft_tokens, left))
    else:
        fed = turn.next_input()
        (outcome,) = sample([turn], [fed], turn.forward(fed, turn.length + 1)[:, -1])
        if isinstance(outcome, Exception):
            raise outcome
        tokens = outcome
    turn.after_decoding_alone()
    return tokens
