"""A stand-in for mlx-lm's LRUPromptCache that is backed by the store."""

import copy
import functools
import logging
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire.errors import InvalidInput
from kvstore_client.caching.checkpoints import Checkpoint, state_of
from kvstore_client.caching.conversation import Conversation
from kvstore_client.caching.live import DEFAULT_SIZE, LiveCaches
from kvstore_client.caching.parking import run_blocking
from kvstore_client.caching.resuming import Resumption, await_earlier_saves
from kvstore_client.caching.save_queue import SaveQueue
from kvstore_client.caching.scope import Quantizing, Scope
from kvstore_client.store import ModelStore
from kvstore_client.tensors.layers import leaves
from kvstore_client.tensors.room import make_room
from kvstore_client.tokens import Tokens, as_tokens, common_length

_ROLES = {"assistant": pb.Checkpoint.REPLY, "user": pb.Checkpoint.USER, "system": pb.Checkpoint.BRANCH}
_MAX_OPEN_FETCHES = 64

log = logging.getLogger("kvstore_client")


@dataclass(eq=False)
class _Fetch:
    model: Any
    salt: str
    key: Hashable
    ids: Tokens
    scope: Scope
    """Says when it began. Its live id is kept while the server has the cache, so that the daemon reads no rows back."""


class StorePromptCache(LiveCaches):
    """Keeps the latest caches live, and asks the daemon only when that has more.

    `store_for` turns the server's key for a model into the store of the model that is loaded under it
    now. It is called often, so it should keep the store for as long as that model stays loaded.
    """

    def __init__(
        self, store_for: Callable[[Any], ModelStore], max_size: int = DEFAULT_SIZE, max_bytes: int | None = None
    ) -> None:
        super().__init__(max_size, max_bytes)
        self._store_for = store_for
        self._fetched: deque[_Fetch] = deque(maxlen=_MAX_OPEN_FETCHES)
        """The prompts that the server may still be computing."""

    def stats_by_type(self) -> dict[str, dict[str, int]]:
        sizes = {kind: [each.nbytes for each in self.idle() if each.kind == kind] for kind in _ROLES}
        return {kind: {"n_sequences": len(each), "n_bytes": sum(each)} for kind, each in sizes.items()}

    def fetch_nearest_cache(self, model: Any, tokens: Sequence[int], *, salt: str | None = None) -> tuple[Any, Any]:
        """Returns a cache of the caller's own, or None; and the tokens still to compute, always at least one."""
        store, ids = self._store_for(model).with_salt(salt), as_tokens(tokens)
        scope = store.current_scope()
        if doubt := store.doubt_about_steps(len(ids) - 1):
            log.info("nothing is reused: %s", doubt)
            return None, tokens
        run_blocking(await_earlier_saves(scope))
        self._fetched.append(fetch := _Fetch(model, scope.model.salt, scope.key, ids, scope))
        conversation, reuse = run_blocking(Resumption(self, scope, ids, may_not_return=True).run(list, len(ids)))
        fetch.scope = conversation.scope
        make_room(conversation.cache, len(tokens))
        return conversation.cache or None, tokens[reuse.length :]

    def insert_cache(
        self,
        model: Any,
        tokens: Sequence[int],
        prompt_cache: list[Any],
        *,
        cache_type: str = "assistant",
        salt: str | None = None,
    ) -> None:
        """Takes the cache over, and saves it on another thread. One that cannot be saved is still kept live."""
        store, ids = self._store_for(model).with_salt(salt), as_tokens(tokens)
        scope = store.scope
        if store.doubt_about_steps(len(ids)):
            return
        try:
            fetched = self._check_fetches(model, scope, ids, is_last=cache_type == "assistant")
            _check_length(prompt_cache, len(ids))
        except InvalidInput as error:  # Raising would end the server's generation loop.
            log.warning("this cache is dropped: %s", error)
            return
        scope = scope.for_request(fetched.begun_at).for_live_cache(fetched.live_id or self.new_id())
        cache = copy.deepcopy(list(prompt_cache))  # It shares the buffers, and the caller's objects stay as they are.
        # The server may have quantized it sooner than the settings say.
        saves = SaveQueue(scope, quantizing=None if len(ids) >= scope.quantized_from else Quantizing(0))
        conversation = Conversation(scope, ids, cache, saves, kind=cache_type)
        conversation.saves.add(Checkpoint(len(ids), _ROLES[cache_type], state_of(cache)))
        saving = conversation.save_without_copy(functools.partial(store.check, scope))
        if conversation.saves.was_refused and store.current_scope().key != scope.key:
            return  # The model has changed, and nothing says which weights these rows come from.
        self.keep(conversation)
        if saving and cache_type != "assistant":
            # The server goes on with a copy of its own, so this one is needed only until the daemon has it.
            saving.add_done_callback(lambda _: self.forget(_is_saved_segment))

    def _check_fetches(self, model: Any, scope: Scope, ids: Tokens, is_last: bool) -> Scope:
        """Returns the scope that the cache was fetched under, or the given one if it was not.

        The model may have changed since, and another fetch may have noticed that.
        """
        its_own = [
            fetch
            for fetch in self._fetched
            if fetch.model == model and common_length(fetch.ids, ids) == min(len(fetch.ids), len(ids))
        ]
        if is_last:
            self._fetched = deque((fetch for fetch in self._fetched if fetch not in its_own), _MAX_OPEN_FETCHES)
        if any(fetch.salt == scope.model.salt and fetch.key != scope.key for fetch in its_own):
            raise InvalidInput("the model has changed since its prompt was fetched")
        latest_first = (fetch for fetch in reversed(its_own) if fetch.key == scope.key)
        nearest = max(latest_first, key=lambda fetch: common_length(fetch.ids, ids), default=None)
        return nearest.scope if nearest else scope


def _check_length(cache: list[Any], length: int) -> None:
    if not length:
        raise InvalidInput("there are no tokens")
    for layer in leaves(cache):
        offset = getattr(layer, "offset", length)
        is_unused = getattr(layer, "keys", ...) is None and layer not in cache  # A member of a CacheList.
        if not (is_unused or (isinstance(offset, int) and offset == length)):
            raise InvalidInput(f"{length} tokens were given, but a layer is at offset {offset}")


def _is_saved_segment(conversation: Conversation) -> bool:
    return conversation.kind != "assistant" and not conversation.saves.unsent
