"""Checkpoints in a chat's preamble: all that comes before its first reply, and that other chats may begin with."""

import heapq
import re
from collections.abc import Iterable
from typing import Any

from kvstore.v1 import kvstore_pb2 as pb
from kvstore_client.caching.planning import TOKENS_WORTH_A_WRITE, CheckpointPlan, PlannedCheckpoint
from kvstore_client.dates import DAY_AND_MONTH, NUMERIC_DATE, YEAR_AFTER
from kvstore_client.tokens import Tokens, as_tokens, common_length, find_run

_DATE = re.compile(rf"\b(?:{NUMERIC_DATE}|{DAY_AND_MONTH}{YEAR_AFTER})")
# An absolute path of two names or more. A slash command, a closing tag, a URL and "and/or" are none.
_PATH = re.compile(r"(?<![\w/.~<*-])/[\w.-]{1,255}/[\w.-]|\b[A-Z]:\\\w")
_LONGEST_LINE_CHARS = 512
_TOKENS_WORTH_A_GUESS = 4 * TOKENS_WORTH_A_WRITE
_MOST_GUESSES = 3
_NEARBY_CHARS = 128
_TOKENS_THAT_A_CUT_CHANGES = 3


def changing_lines(text: str, start: int, end: int) -> list[int]:
    """Returns where the first line with a date and the first with a path begin, between two places of a text."""
    places = [found.start() for pattern in (_DATE, _PATH) if (found := pattern.search(text, start, end))]
    return [max(text.rfind("\n", start, at) + 1, at - _LONGEST_LINE_CHARS, start) for at in places]


def tokens_before(tokenizer: Any, text: str, chars: int, tokens: Tokens) -> int:
    """Returns about how many of a text's tokens come before a character, or 0 if that cannot be told.

    It tokenizes only the few words before that place, and finds them among the tokens.
    """
    nearby = as_tokens(tokenizer.encode(text[max(chars - _NEARBY_CHARS, 0) : chars], add_special_tokens=False))
    nearby = nearby[_TOKENS_THAT_A_CUT_CHANGES:]
    run = nearby[:-_TOKENS_THAT_A_CUT_CHANGES]
    if not len(run) or (at := find_run(tokens, run, text.count(tokenizer.decode(run.tolist()), 0, chars))) < 0:
        return 0
    return at + common_length(nearby, tokens[at:])


def _spaced(places: Iterable[int], taken: list[int], least_tokens: int) -> dict[int, int]:
    """Returns how many tokens each place spares over the one before it, and leaves out those that spare too few."""
    spared: dict[int, int] = {}
    for at in sorted(places):
        gap = at - max((earlier for earlier in (*taken, *spared) if earlier <= at), default=at)
        if gap >= least_tokens:
            spared[at] = gap
    return spared


def plan_preamble(start: int, likely: Iterable[int], possible: Iterable[int] = ()) -> CheckpointPlan:
    """Returns the lasting checkpoints past `start` that pay. A fork that is only possible must spare more tokens."""
    first = _spaced(likely, [start], TOKENS_WORTH_A_WRITE)
    apart = (at for at in possible if all(abs(at - other) >= TOKENS_WORTH_A_WRITE for other in first))
    others = _spaced(apart, [start, *first], _TOKENS_WORTH_A_GUESS)
    places = [*first, *heapq.nlargest(_MOST_GUESSES, others, others.__getitem__)]
    return dict.fromkeys(places, PlannedCheckpoint(pb.Checkpoint.BRANCH, is_rarely_used=True))
