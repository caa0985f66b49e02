"""Remembers what was evicted to make room, so that a miss can say so."""

import threading
from collections import Counter, OrderedDict
from collections.abc import Iterable
from typing import Any, NamedTuple

from kvstore.format.records import Kind, Record, record_key
from kvstore.wire.limits import BLOCK_TOKENS, TOKEN_BYTES

_MAX_GHOSTS = 20_000
_NAME_BYTES = 8


class _Ghost(NamedTuple):
    parent: bytes
    kind: Kind
    num_tokens: int


class Ghosts:
    """Remembers the keys of the latest records to go, and none of their tokens.

    No other lock is taken under `_lock`.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._ghosts: OrderedDict[bytes, _Ghost] = OrderedDict()
        self._shapes: dict[bytes, Counter[tuple[Kind, int]]] = {}
        """By parent: which keys are worth working out for a prompt."""
        self._roots: dict[bytes, set[bytes]] = {}

    def __contains__(self, key: bytes) -> bool:
        return key[:_NAME_BYTES] in self._ghosts

    def add(self, records: Iterable[Record]) -> None:
        """Remembers evicted records, other than window rows, and forgets the oldest past the limit."""
        with self._lock:
            for record in records:
                if record.kind != Kind.WINDOW:
                    name = record.key if record.kind == Kind.ROOT else record.key[:_NAME_BYTES]
                    self._add(name, _Ghost(record.parent[:_NAME_BYTES], record.kind, len(record.tokens) // TOKEN_BYTES))

    def _add(self, name: bytes, ghost: _Ghost) -> None:
        self._remove(name)
        self._ghosts[name] = ghost
        if ghost.kind == Kind.ROOT:
            self._roots.setdefault(ghost.parent, set()).add(name)
        else:
            self._shapes.setdefault(ghost.parent, Counter())[ghost.kind, ghost.num_tokens] += 1
        if len(self._ghosts) > _MAX_GHOSTS:
            self._remove(next(iter(self._ghosts)))

    def _remove(self, name: bytes) -> None:
        if (ghost := self._ghosts.pop(name, None)) is None:
            return
        if ghost.kind == Kind.ROOT:
            self._roots[ghost.parent].remove(name)
            if not self._roots[ghost.parent]:
                del self._roots[ghost.parent]
        else:
            self._shapes[ghost.parent] -= Counter([(ghost.kind, ghost.num_tokens)])
            if not self._shapes[ghost.parent]:
                del self._shapes[ghost.parent]

    def roots(self, scope: bytes) -> list[bytes]:
        """Returns the keys of the evicted roots of one model and salt."""
        with self._lock:
            return list(self._roots.get(scope[:_NAME_BYTES], ()))

    def reach(self, parent: bytes, cell_start: int, tokens: bytes, kinds: Iterable[Kind]) -> int:
        """Returns the furthest end of an evicted record of one cell that lay along its tokens; or 0."""
        with self._lock:
            shapes = list(self._shapes.get(parent[:_NAME_BYTES], ()))
        for kind, count in sorted(shapes, key=lambda shape: -shape[1]):
            size = count * TOKEN_BYTES
            if kind in kinds and size <= len(tokens) and record_key(parent, tokens[:size], kind, 0, cell_start) in self:
                return cell_start + count
        return 0

    def clear(self) -> None:
        """Forgets every eviction, so that no later miss is put down to one."""
        with self._lock:
            self._ghosts, self._shapes, self._roots = OrderedDict(), {}, {}

    def dump(self, count: int) -> list[Any]:
        """Returns that many of the latest, in a form for msgpack."""
        with self._lock:
            return [[name, *ghost] for name, ghost in list(self._ghosts.items())[-count:]]

    def load(self, dumped: Iterable[Any]) -> None:
        """Adds those that `dump` returned."""
        with self._lock:
            for name, parent, kind, num_tokens in dumped:
                self._add(name, _Ghost(parent, Kind(kind), num_tokens))

    def reach_from(self, anchor: bytes, start: int, prompt: bytes) -> int:
        """Returns how far evicted blocks went on along a prompt, from the anchor that ends at `start`."""
        while True:
            cell = prompt[start * TOKEN_BYTES : (start + BLOCK_TOKENS) * TOKEN_BYTES]
            end = self.reach(anchor, start, cell, [Kind.BLOCK])
            if end < start + BLOCK_TOKENS:
                return max(start, end)
            anchor, start = record_key(anchor, cell), end
