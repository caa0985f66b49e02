"""What a new record makes redundant. What is durable is removed only once its successor is."""

import itertools
from collections import deque
from collections.abc import Iterable, Sequence

import numpy as np

from kvstore.engine.deferred_state import DeferredState
from kvstore.engine.recency import Recency
from kvstore.engine.tiers import LocalTiers
from kvstore.format.priority import LastUse, Priority
from kvstore.format.records import Chain, Kind, Record
from kvstore.matching.prompt import prompt_of
from kvstore.matching.tree import MemoizedTier, Tree
from kvstore.ram.arena import Slot, byte_range
from kvstore.ram.entries import Durability
from kvstore.retention import rules
from kvstore.retention.pins import Pins
from kvstore.retention.pruning import Line
from kvstore.retention.put_guards import PutGuard, PutGuards
from kvstore.v1 import kvstore_pb2 as pb


def _begins_with(tensors: list[tuple[int, int]], long: Slot, long_rows: int, short: Slot, rows: int) -> bool:
    offset = 0
    for outer, row_bytes in tensors:
        end = offset + outer * row_bytes
        if end > offset:
            whole = byte_range(long, offset * long_rows, end * long_rows).reshape(outer, -1)
            start = byte_range(short, offset * rows, end * rows).reshape(outer, -1)
            if not np.array_equal(whole[:, : rows * row_bytes], start):
                return False
        offset = end
    return True


def _superseded(tiers: LocalTiers, block: Record) -> list[Record]:
    """Returns the shorter blocks whose rows this one repeats bit for bit. Any that differ were first, and stay."""
    tree = tiers.tree()
    shorter = [b for b in tree.along(block.parent, block.tokens, Kind.BLOCK) if b.key != block.key]
    root = tree.find(block.root) if shorter else None
    if root is None:
        return []
    redundant = []
    for other in shorter:
        entries = [entry for key in (block.key, other.key) if (entry := tiers.ram.lease(key))]
        try:
            if other.lost or not other.size:
                redundant.append(other)
            elif len(entries) == 2:
                long, short = ((entry.slot, entry.record.end - entry.record.start) for entry in entries)
                if _begins_with(Chain.of(root).geometry.tensors[0], *long, *short):
                    redundant.append(other)
        finally:
            tiers.ram.release(entries)
    return redundant


class Pruner:
    """Applies the retention rules to each conversation that has grown.

    All but `note_checkpoint` is for the disk thread.
    """

    def __init__(
        self, tiers: LocalTiers, pins: Pins, guards: PutGuards, deferred_state: DeferredState, recency: Recency
    ) -> None:
        self._tiers, self._pins, self._guards, self._deferred_state, self._recency = (
            tiers,
            pins,
            guards,
            deferred_state,
            recency,
        )
        self._new_checkpoints: deque[tuple[bytes, int, int]] = deque()
        self._ready: dict[bytes, int] = {}
        """For each checkpoint, the stamp at which it was put; or 0, if it has only been written."""

    def _remove(self, records: Sequence[Record], puts: Sequence[PutGuard]) -> None:
        with self._guards.removing([record for record in records if record.key not in self._pins], puts) as unguarded:
            for record in unguarded:
                self._deferred_state.release(record.key)
            if unguarded:
                self._tiers.remove(unguarded)

    def after_writing(self, stored: Sequence[Record]) -> None:
        """Removes the short blocks that these records replace, and notes the automatic checkpoints among them."""
        for record in stored:
            if record.kind == Kind.BLOCK:
                with self._guards.watching() as puts:
                    self._remove(_superseded(self._tiers, record), puts)
            elif record.kind == Kind.CHECKPOINT and rules.is_automatic(record.checkpoint().role):
                # A crash would no longer fall back on the one before it.
                self.note_checkpoint(record.key, was_put=False)

    def note_checkpoint(self, key: bytes, was_put: bool = True) -> None:
        """Has a checkpoint's conversation pruned, once all that is queued now has been written."""
        self._new_checkpoints.append(
            (key, self._tiers.ram.queue.last_sequence(), self._recency.now() if was_put else 0)
        )

    @property
    def backlog(self) -> int:
        """Returns how many checkpoints are waiting for `prune`."""
        return len(self._new_checkpoints) + len(self._ready)

    def prune(self) -> bool:
        """Prunes one conversation whose new rows have been written, and returns False if there was none."""
        new, ram = self._new_checkpoints, self._tiers.ram
        while new and not ram.queue.has_queued(new[0][1]):
            key, _, put_at = new.popleft()
            self._ready[key] = max(put_at, self._ready.get(key, 0))
        if not self._ready:
            return False
        with self._guards.watching() as puts:
            tree = Tree(*map(MemoizedTier, self._tiers.tree().tiers))
            # The newest first, since it stands for the earlier ones on its line.
            key, put_at = self._ready.popitem()
            if line := self._line_to(tree, key):
                self._prune(line, max([put_at, *(self._ready.pop(each, 0) for each in line.records)]), puts)
        return True

    def _prune(self, line: Line, put_at: int, puts: Sequence[PutGuard]) -> None:
        if has_gone_on := rules.has_taken_another_turn(line.points, line.branches):
            self._recency.note_reuse(line.prompt.uses(line.prompt.length)[0], line.state_keys(rules.tips(line.points)))
        if line.prompt.chain.geometry.has_state:
            self._prune_state(line, has_gone_on, put_at)
        if line.points[0].role == pb.Checkpoint.REPLY:
            self._remove(line.outgrown_records(), puts)

    def _prune_state(self, line: Line, has_gone_on: bool, put_at: int) -> None:
        ram, ssd, geometry = self._tiers.ram, self._tiers.ssd, line.prompt.chain.geometry
        row_bytes, tip = max(geometry.token_bytes[0], 1), line.records[line.points[0].key]
        state_tokens = (tip.size + geometry.window_bytes) / row_bytes
        tier_tokens = (ssd.budget_bytes if ssd else ram.usage().limit_bytes) / row_bytes
        line.points = rules.with_waypoints(line.points, state_tokens, tier_tokens, needs_durable=ssd is not None)
        self._supersede(line, None if has_gone_on else rules.before_the_question(line.points, state_tokens))
        self._note_stale(line)
        if put_at:
            entry = ram.entry(tip.key)
            is_reused = has_gone_on or (entry is not None and entry.priority == Priority.REUSED)
            waypoints = [point for point in line.points if point.is_waypoint]
            self._keep_in_step(line, waypoints, LastUse(put_at, Priority.REUSED if is_reused else Priority.ONCE))
            # These are on probation, so they are kept only while the conversation runs.
            self._keep_in_step(line, rules.restarts(line.points, state_tokens), LastUse(put_at, Priority.ONCE))

    def _is_durable(self, key: bytes) -> bool:
        entry = self._tiers.ram.entry(key)
        return entry is None or entry.durability in (Durability.QUEUED, Durability.WRITTEN)

    def _line_to(self, tree: Tree, key: bytes) -> Line | None:
        checkpoint = tree.find(key)
        prompt = prompt_of(tree, checkpoint) if checkpoint else None
        line = Line(prompt, self._is_durable, self._recency.is_stale) if prompt else None
        return line if line and key in line.records else None

    def _supersede(self, line: Line, before_the_question: rules.Point | None) -> None:
        deferred_state, points = self._deferred_state, line.points
        for reply in rules.recently_dropped(points, line.branches):
            if reply.key in deferred_state:
                deferred_state.release(reply.key)
                self._recency.note_stale([reply.key])
        turn = rules.tips(points)[-1]
        if deferred_state.is_needed(points[0].key) and not (turn.is_durable or deferred_state.is_needed(turn.key)):
            # The reply was computed from a hit on an old turn, so no put has asked to keep that turn.
            keys = line.prompt.state_keys(line.records[turn.key])
            self._recency.note_needed(keys)
            deferred_state.keep(keys)
        recent = rules.recent(points)
        for index in range(len(rules.tips(points)), len(points)):
            point = points[index]
            if point.is_durable:
                deferred_state.release(point.key)
            elif point in (before_the_question, *rules.last_user_turn(points)) or (
                not point.is_stale and rules.is_shared(points, index, line.branches)
            ):
                # The last user turn is kept anew, so that it falls idle only with its conversation.
                if point.role == pb.Checkpoint.USER or not deferred_state.is_needed(point.key):
                    deferred_state.keep(line.prompt.state_keys(line.records[point.key]))
            elif point in recent:
                deferred_state.keep(line.prompt.state_keys(line.records[point.key]), is_needed=False)
            else:
                deferred_state.release(point.key)
        if self._tiers.ssd and (due := rules.due(points)):
            deferred_state.write(line.prompt.state_keys(line.records[due.key]))

    def _keep_in_step(self, line: Line, points: Iterable[rules.Point], use: LastUse) -> None:
        for point in points:
            if block := line.prompt.block_at(point.length - 1):
                self._recency.keep_in_step(block.key, line.state_keys([point]), use)

    def _note_stale(self, line: Line) -> None:
        stale = rules.stale(line.points, line.branches)
        keys = line.state_keys(stale)
        for later, point in itertools.pairwise(line.points):
            if point in stale:  # The windows after it may be those of checkpoints that RAM has let go.
                keys.update(line.prompt.window_keys(point.length, later.length))
        keys = set(self._deferred_state.not_kept(keys))
        for point in rules.replaced_turns(line.points, line.branches):
            if not self._recency.is_stale(point.key) and (branch := self._line_to(line.prompt.tree, point.key)):
                keys |= branch.state_keys(branch.points[:1])
        if keys:
            others = [point for point in line.points if not (point.is_stale or point in stale)]
            self._recency.note_stale(keys - line.state_keys(others))
