"""Misses, with the text at which each parted and what would help."""

import os
from typing import Any

from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire.limits import TOKEN_BYTES
from kvstore_client.client import Client, as_dict
from kvstore_client.insight import advice
from kvstore_client.insight.causes import Cause, Fork, cause_of
from kvstore_client.insight.places import Place
from kvstore_client.insight.text import Detokenizer

_SHOWN_CHARS = 120
_LEAD_IN_BYTES = 8 * TOKEN_BYTES
_TEMPLATE_TOKENS = 16
"""Any two chats have this many in common where they part."""
_SHORT_REPLY_TOKENS = 128
"""A healthy tool loop may compute a call again, as its template lays it out."""
_OF_EVERY_TURN = (Cause.REASONING_DROPPED, Cause.REPLY_REWRITTEN)
"""These part at a new point each time."""

Row = dict[str, Any]

_last_explained: dict[tuple[bytes, str | None], Row | None] = {}
"""The dashboard asks at each update, and 100 groups take a quarter of a second. Each call replaces all of it."""


def _fork_of(group: pb.MissesResponse.Group, detokenizer: Detokenizer) -> Fork:
    # Each side is decoded with what precedes it, since a character may be spread over several tokens.
    lead_in = group.before[-_LEAD_IN_BYTES:]
    asked, stored = detokenizer.text(lead_in + group.asked), detokenizer.text(lead_in + group.stored)
    shared = os.path.commonprefix([asked, stored])  # noqa: RUF071
    if not detokenizer.has_tokenizer:
        shared = detokenizer.text(lead_in)
    asked, stored = asked[len(shared) :], stored[len(shared) :]
    before = detokenizer.text(group.before + group.asked).removesuffix(asked)
    ending = detokenizer.text(group.ending)
    return Fork(before, asked, stored, ending, group.rejoins, group.asked_recurs, group.stored_recurs)


def _explain(group: pb.MissesResponse.Group, tokenizer: str | None) -> Row | None:
    """Returns None for a miss that is part of any healthy chat."""
    kind, lost_each = group.latest.kind, group.tokens_lost / group.count
    row = as_dict(group.latest) | {"count": group.count, "tokens_lost": group.tokens_lost, "matched": group.matched}
    row |= {"model_id": group.model_id, "cause": None, "fork": None}
    row["advice"] = advice.for_reason(kind, group.takes_checkpoints)
    if not group.asked:
        return row if lost_each >= _TEMPLATE_TOKENS else None
    detokenizer = Detokenizer(group.tokenizers, tokenizer)
    fork = _fork_of(group, detokenizer)
    row["fork"] = {
        "before": fork.before[-_SHOWN_CHARS:],
        "asked": fork.asked[:_SHOWN_CHARS],
        "stored": fork.stored[:_SHOWN_CHARS],
        "is_text": detokenizer.has_tokenizer,
    }
    cause = cause_of(fork)
    # A missing checkpoint is the lesser cause if the two parted by mistake.
    if kind == "diverged" or (kind == "no_checkpoint" and cause != Cause.NEW_TEXT):
        row |= {"cause": cause.value, "advice": advice.FOR_CAUSE[cause]}
    is_small = lost_each < (_SHORT_REPLY_TOKENS if fork.place == Place.REPLY else _TEMPLATE_TOKENS)
    # A change to the system prompt's last words costs little at first, and later the whole history.
    is_a_warning = cause in (Cause.CLOCK, Cause.EDITED) and fork.ends_system_prompt
    return None if is_small and not is_a_warning else row


def _merged(rows: list[Row]) -> list[Row]:
    """Gives each model one row for a cause that comes with every turn. It shows the latest."""
    merged: dict[Any, Row] = {}
    for index, row in enumerate(sorted(rows, key=lambda each: -each["time"])):
        latest = merged.setdefault((row["model_id"], row["cause"]) if row["cause"] in _OF_EVERY_TURN else index, row)
        if latest is not row:
            latest["count"] += row["count"]
            latest["tokens_lost"] += row["tokens_lost"]
    return list(merged.values())


def explain_all(response: pb.MissesResponse, tokenizer: str | None = None) -> list[Row]:
    """Returns the groups of misses with their causes and advice, those that lost most tokens first."""
    global _last_explained
    known, groups = _last_explained, {(group.SerializeToString(), tokenizer): group for group in response.groups}
    explained = {key: known[key] if key in known else _explain(group, tokenizer) for key, group in groups.items()}
    _last_explained = explained
    rows = [dict(row) for row in explained.values() if row]
    return sorted(_merged(rows), key=lambda row: -row["tokens_lost"])


def about_the_rest(response: pb.MissesResponse, has_rows: bool) -> str:
    """Returns a sentence on the misses that evictions took, or on why there are no rows. It may be empty."""
    if response.erased:
        went = "1 miss went" if response.erased == 1 else f"{response.erased:,} misses went"
        return f"{'' if has_rows else 'None to show. '}{went} with an eviction, to leave none of its text here."
    return "" if has_rows else "No costly misses since the daemon started."


def explained_misses(client: Client, count: int, tokenizer: str | None = None) -> list[Row]:
    """Returns the daemon's `count` costliest groups of misses, explained."""
    return explain_all(client.link.miss_groups(), tokenizer)[:count]
