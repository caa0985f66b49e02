"""A stand-in for mlx-lm's LRUPromptCache that is backed by the store."""

import copy
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from mlx_lm.models import cache as lm

from kvstore.errors import InvalidInput
from kvstore.v1 import kvstore_pb2 as pb
from kvstore_client import ranks
from kvstore_client.checkpoints import cuts_anywhere
from kvstore_client.results import Hit, Reason
from kvstore_client.store import ModelStore
from kvstore_client.tokens import Tokens, as_tokens, ends_inside_image

log = logging.getLogger("kvstore_client")

_ROLES = {"assistant": pb.Checkpoint.REPLY, "user": pb.Checkpoint.TURN, "system": pb.Checkpoint.BRANCH}


def _owner(store: ModelStore) -> tuple[str, str, str]:
    return store.identity.id, store.settings.text, store.salt or ""


@dataclass(eq=False)
class _Live:
    owner: tuple[str, str, str]
    ids: Tokens
    cache: list[Any]
    role: Any
    nbytes: int
    shortest: int
    """The fewest tokens that it can be trimmed to."""

    def shared(self, ids: Tokens) -> int:
        size = min(len(ids), len(self.ids))
        differences = np.flatnonzero(ids[:size] != self.ids[:size])
        return int(differences[0]) if len(differences) else size

    def serves(self, ids: Tokens) -> int:
        length = min(self.shared(ids), len(ids) - 1)
        while ends_inside_image(ids, length):
            length -= 1
        return length if length >= self.shortest else 0


class StorePromptCache:
    """Keeps the latest caches live, and asks the daemon only when that has more. For one thread.

    `store_for` turns the server's key for a model into the store of the model that is loaded under it
    now. It is called often, so it should keep the store for as long as that model stays loaded.
    """

    def __init__(self, store_for: Callable[[Any], ModelStore], max_size: int = 4, max_bytes: int = 1 << 63) -> None:
        self._store_for, self.max_size, self.max_bytes = store_for, max_size, max_bytes
        self._live: list[_Live] = []  # Least recently used first.

    def __len__(self) -> int:
        return len(self._live)

    @property
    def nbytes(self) -> int:
        return sum(live.nbytes for live in self._live)

    def stats_by_type(self) -> dict[str, dict[str, int]]:
        sizes = {name: [live.nbytes for live in self._live if live.role == role] for name, role in _ROLES.items()}
        return {name: {"n_sequences": len(each), "n_bytes": sum(each)} for name, each in sizes.items()}

    def trim_to(self, *, n_sequences: int | None = None, n_bytes: int | None = None) -> None:
        """Lets live caches go. The daemon keeps them."""
        while self._live and (
            (n_sequences is not None and len(self) > n_sequences) or (n_bytes is not None and self.nbytes > n_bytes)
        ):
            del self._live[0]

    def fetch_nearest_cache(self, model: Any, tokens: Sequence[int], *, salt: str | None = None) -> tuple[Any, Any]:
        """A cache of the caller's own, or None; and the tokens still to compute, always at least one."""
        hit = self.restore(self._store_for(model).with_salt(salt), as_tokens(tokens))
        return hit.cache, tokens[hit.length :]

    def insert_cache(
        self,
        model: Any,
        tokens: Sequence[int],
        prompt_cache: list[Any],
        *,
        cache_type: str = "assistant",
        salt: str | None = None,
    ) -> None:
        """Takes the cache over, and saves it on another thread."""
        try:
            self.keep(self._store_for(model).with_salt(salt), as_tokens(tokens), prompt_cache, _ROLES[cache_type])
        except InvalidInput as error:  # Raising would end the server's generation loop.
            log.warning("this cache cannot be saved: %s", error)

    def restore(self, store: ModelStore, ids: Tokens) -> Hit:
        mine = [live for live in reversed(self._live) if live.owner == _owner(store)]
        best = max(mine, key=lambda live: live.serves(ids), default=None)
        length = best.serves(ids) if best else 0
        matched = max((live.shared(ids) for live in mine), default=0)
        stored = 0
        if 0 < length < len(ids) - 1:
            match = store.lookup(ids[:-1])
            stored, matched = match.longest, max(matched, match.matched)
        if group := store.identity.group:
            rows = ranks.gather(group, [length, stored, matched])
            length, stored, matched = rows.min(axis=0).tolist()
            length *= bool((rows[:, 0] == length).all())
        if not length or stored > length:
            hit = store.get(ids)
            if hit.length >= length:
                return hit
        assert best
        self._live.remove(best)
        self._live.append(best)
        cache = copy.deepcopy(best.cache)  # Shares the buffers until either side writes.
        if length < len(best.ids):
            lm.trim_prompt_cache(cache, len(best.ids) - length)
        return Hit(cache, length, ids[length:].tolist(), None, Reason("live in this worker", "hit"), matched)

    def keep(self, store: ModelStore, ids: Tokens, cache: list[Any], role: Any) -> None:
        store.put_behind(ids, cache, role)
        shortest = len(ids)
        if cuts_anywhere(cache):
            quantized = any(isinstance(layer, lm.QuantizedKVCache) for layer in cache)
            shortest = min(store.settings.start, shortest) if quantized else 1
            if role != pb.Checkpoint.REPLY:
                return  # The reply's cache will hold these rows too.
        new = _Live(_owner(store), ids, cache, role, sum(layer.nbytes for layer in cache), shortest)
        self._live = [
            live
            for live in self._live
            if not (live.owner == new.owner and shortest <= len(live.ids) == live.shared(ids))
        ]
        self._live.append(new)
        self.trim_to(n_sequences=self.max_size, n_bytes=self.max_bytes)
