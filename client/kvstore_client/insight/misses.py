"""Misses, with the text at which each parted and what would help."""

import os
from typing import Any

from kvstore.v1 import kvstore_pb2 as pb
from kvstore_client.client import Client, as_dict
from kvstore_client.insight.causes import cause_of
from kvstore_client.insight.text import Detokenizer

_SHOWN_CHARS = 120
_ADVICE = {
    "nothing_stored": "Normal for a first prompt, and after a change of weights, adapter, salt or engine version.",
    "other_settings": "Use the same kv_bits, group size, max_kv_size and draft model on every worker.",
    "no_checkpoint": "Generate through stream_generate or serve: they leave a checkpoint here for next time.",
    "damaged": "The next put repairs it. If it recurs, run `kvstore-cli check` and look at the disk.",
    "evicted": "Raise --disk-budget or the model's quota, pin the prompt, or give other models a quota.",
    "busy": "Raise --budget, or run fewer transfers at once.",
}


def _explain(group: pb.MissesResponse.Group, tokenizer: str | None) -> dict[str, Any]:
    kind = group.latest.kind
    row = as_dict(group.latest) | {"count": group.count, "tokens_lost": group.tokens_lost, "matched": group.matched}
    row |= {"model_id": group.model_id, "cause": None, "advice": _ADVICE.get(kind, ""), "fork": None}
    if not group.asked:
        return row
    detokenizer = Detokenizer(group.tokenizers, tokenizer)
    # Each side is decoded with what precedes it, since a character may be spread over several tokens.
    asked, stored = detokenizer.text(group.before + group.asked), detokenizer.text(group.before + group.stored)
    before = os.path.commonprefix([asked, stored])  # noqa: RUF071
    if not detokenizer.has_tokenizer:
        before = detokenizer.text(group.before)
    asked, stored = asked[len(before) :], stored[len(before) :]
    row["fork"] = {
        "before": before[-_SHOWN_CHARS:],
        "asked": asked[:_SHOWN_CHARS],
        "stored": stored[:_SHOWN_CHARS],
        "is_text": detokenizer.has_tokenizer,
    }
    texts = (before, asked, stored) if detokenizer.has_tokenizer else ("", "", "")
    cause = cause_of(*texts, group.rejoins, group.is_reordered)
    # A missing checkpoint is the lesser cause if the two parted by mistake.
    if kind == "diverged" or (kind == "no_checkpoint" and cause.name != "new_text"):
        row |= {"cause": cause.name, "advice": cause.advice}
    return row


def explained_misses(client: Client, count: int, tokenizer: str | None = None) -> list[dict[str, Any]]:
    """Returns up to `count` groups of misses with their causes and advice, those that lost most tokens first."""
    return [_explain(group, tokenizer) for group in client.link.miss_groups().groups[:count]]
