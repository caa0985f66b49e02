"""The latest misses, grouped, with the tokens around the point where each parted from what is stored."""

import threading
from dataclasses import dataclass

from kvstore.matching.overlap import count_repeated
from kvstore.matching.planner import Plan
from kvstore.matching.prompt import Prompt
from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire.limits import TOKEN_BYTES

_MAX_GROUPS = 100
_SAME_POINT_TOKENS = 16  # A clock parts at its hour, its minute or its second.
_CONTEXT_BYTES = 4096 * TOKEN_BYTES  # Enough to see where a long tool's description began.
_SHOWN_BYTES = 256 * TOKEN_BYTES
_GROUPING_BYTES = 96 * TOKEN_BYTES
_COMPARED_TOKENS = 8192
_PROBE_BYTES = 24 * TOKEN_BYTES


def is_miss(plan: Plan, live_length: int) -> bool:
    """Returns True if something other than its being new held a prompt back."""
    if plan.reason.kind in (pb.Reason.HIT, pb.Reason.NEW_TOKENS):
        return False
    is_made_good = live_length > plan.length and live_length >= plan.matched
    return not is_made_good or (plan.reason.kind == pb.Reason.DIVERGED and live_length == plan.matched)


def _recurs(tokens: bytes, other: bytes) -> bool:
    return len(tokens) >= _PROBE_BYTES and tokens[:_PROBE_BYTES] in other


@dataclass(frozen=True)
class Divergence:
    """Says where a prompt stops matching. It has tokens only if a stored prompt goes on otherwise."""

    root: bytes = b""
    matched: int = 0
    before: bytes = b""
    asked: bytes = b""
    stored: bytes = b""
    ending: bytes = b""
    asked_recurs: bool = False
    stored_recurs: bool = False
    num_repeated: int = 0
    """Of the tokens after `matched`, those that stored prompts have further on."""

    @property
    def rejoins(self) -> bool:
        return self.num_repeated > 0

    @classmethod
    def of(cls, prompt: Prompt | None) -> "Divergence":
        """Finds where a prompt stops matching, and copies the tokens around that point."""
        if prompt is None:
            return cls()
        root, matched = prompt.chain.root.key, prompt.matched
        if not prompt.diverges:
            return cls(root, matched)
        at = matched * TOKEN_BYTES
        asked = prompt.tokens[at:]
        # What it reads is in proportion to what the worker is about to compute.
        stored = prompt.stored_sequel(min((2 * len(asked) + _SHOWN_BYTES) // TOKEN_BYTES, _COMPARED_TOKENS))
        return cls(
            root,
            matched,
            before=prompt.tokens[max(at - _CONTEXT_BYTES, 0) : at],
            asked=asked[:_SHOWN_BYTES],
            stored=stored[:_SHOWN_BYTES],
            ending=asked[-_SHOWN_BYTES:],
            asked_recurs=_recurs(asked, stored),
            stored_recurs=_recurs(stored, asked),
            num_repeated=count_repeated(prompt),
        )


@dataclass(frozen=True)
class _Group:
    model_id: str
    latest: pb.StatsResponse.Miss
    divergence: Divergence
    count: int
    tokens_lost: int
    takes_checkpoints: bool

    def takes(self, model_id: str, miss: pb.StatsResponse.Miss, divergence: Divergence) -> bool:
        is_alike = (self.model_id, self.latest.kind, self.divergence.root) == (model_id, miss.kind, divergence.root)
        distance = abs(self.divergence.matched - divergence.matched)
        if not is_alike or distance > _SAME_POINT_TOKENS or self.divergence.rejoins != divergence.rejoins:
            return False
        # Two documents of one length are not one point. The last few tokens may be part of what varies.
        earlier, later = sorted((self.divergence, divergence), key=lambda each: each.matched)
        common = later.before[: len(later.before) - distance * TOKEN_BYTES][-_GROUPING_BYTES:]
        return earlier.before[:-_PROBE_BYTES].endswith(common[:-_PROBE_BYTES])

    def message(self) -> pb.MissesResponse.Group:
        fields = {name: value for name, value in vars(self.divergence).items() if name not in ("root", "num_repeated")}
        return pb.MissesResponse.Group(
            latest=self.latest,
            model_id=self.model_id,
            count=self.count,
            tokens_lost=self.tokens_lost,
            takes_checkpoints=self.takes_checkpoints,
            rejoins=self.divergence.rejoins,
            **fields,
        )


class Misses:
    """Groups the latest misses by where they parted, in memory alone. `_lock` guards the list, latest last."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._groups: list[_Group] = []
        self.num_erased = 0
        """The misses that lost tokens, and went with their text."""

    def add(
        self,
        model_id: str,
        miss: pb.StatsResponse.Miss,
        divergence: Divergence,
        tokens_lost: int,
        takes_checkpoints: bool,
    ) -> None:
        """Counts a miss in the group that parted at the same point, or starts a group."""
        count = 1
        with self._lock:
            for index, group in enumerate(self._groups):
                if group.takes(model_id, miss, divergence):
                    count, tokens_lost = count + group.count, tokens_lost + group.tokens_lost
                    del self._groups[index]
                    break
            self._groups.append(_Group(model_id, miss, divergence, count, tokens_lost, takes_checkpoints))
            if len(self._groups) > _MAX_GROUPS:
                # Of the older half, the least. So small misses do not push a large one out at once.
                self._groups.remove(min(self._groups[: _MAX_GROUPS // 2], key=lambda group: group.tokens_lost))

    def forget_text(self, model_id: str | None) -> None:
        """Drops the groups that quote a model's tokens, or any model's for None.

        What has been evicted on purpose is not to be read here either.
        """
        with self._lock:
            kept = []
            for group in self._groups:
                if not (group.divergence.asked and model_id in (None, group.model_id)):
                    kept.append(group)
                elif group.tokens_lost:
                    self.num_erased += group.count
            self._groups = kept

    def groups(self) -> list[pb.MissesResponse.Group]:
        """Returns the groups, with those that lost the most tokens first."""
        with self._lock:
            groups = self._groups[::-1]
        return [group.message() for group in sorted(groups, key=lambda group: -group.tokens_lost)]
