"""A stand-in for mlx-lm's LRUPromptCache that is backed by the store."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

from kvstore.v1 import kvstore_pb2 as pb
from kvstore_client.generation.backup import Backup
from kvstore_client.generation.checkpoints import Checkpoint, state_of
from kvstore_client.generation.conversation import Conversation
from kvstore_client.generation.live import DEFAULT_SIZE, LiveCaches
from kvstore_client.generation.resuming import resume
from kvstore_client.store import ModelStore
from kvstore_client.tensors.room import make_room
from kvstore_client.tokens import as_tokens

_ROLES = {"assistant": pb.Checkpoint.REPLY, "user": pb.Checkpoint.TURN, "system": pb.Checkpoint.BRANCH}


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

    def stats_by_type(self) -> dict[str, dict[str, int]]:
        sizes = {kind: [each.nbytes for each in self.idle() if each.kind == kind] for kind in _ROLES}
        return {kind: {"n_sequences": len(each), "n_bytes": sum(each)} for kind, each in sizes.items()}

    def fetch_nearest_cache(self, model: Any, tokens: Sequence[int], *, salt: str | None = None) -> tuple[Any, Any]:
        """A cache of the caller's own, or None; and the tokens still to compute, always at least one."""
        scope = self._store_for(model).with_salt(salt).current_scope()
        scope.link.saver.drain(scope.link.saver.patience)
        conversation, start = resume(self, scope, as_tokens(tokens), list, may_not_return=True)
        make_room(conversation.cache, len(tokens))
        return conversation.cache or None, tokens[start.length :]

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
        if not len(ids):
            return
        scope = store.scope
        cache = copy.deepcopy(list(prompt_cache))  # It shares the buffers, and the caller's objects stay as they are.
        conversation = Conversation(scope, ids, cache, Backup(scope), kind=cache_type)
        conversation.backup.add(Checkpoint(len(ids), _ROLES[cache_type], state_of(cache)))
        saving = conversation.backup.lend(ids, cache, functools.partial(store.check, scope))
        if conversation.backup.was_refused and store.current_scope().key != scope.key:
            return  # The model has changed, and nothing says which weights these rows come from.
        self.keep(conversation)
        if saving and cache_type != "assistant":
            # The server goes on with a copy of its own, so this one is needed only until the daemon has it.
            saving.add_done_callback(lambda _: self.forget(_is_saved_segment))


def _is_saved_segment(conversation: Conversation) -> bool:
    return conversation.kind != "assistant" and not conversation.backup.waiting
