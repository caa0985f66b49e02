"""Keeps finished responses in memory, for `previous_response_id` and the routes that read them."""

import json
import threading
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from kvstore.wire.limits import MAX_TOKENS, MIB
from kvstore_client.api.errors import invalid
from kvstore_client.api.reply import Json
from kvstore_client.api.responses.items import Transcript
from kvstore_client.caching.held import HeldTokens
from kvstore_client.caching.scope import Scope
from kvstore_client.chat.events import ErrorKind, RequestError
from kvstore_client.models.options import Media
from kvstore_client.tokens import Tokens, common_length
from kvstore_client.transport.evictions import Evictions, now

MAX_STORED_BYTES = 256 * MIB
_BYTES_PER_OBJECT = 256

Owner = tuple[str | None, str | None]
"""A tenant and a `cache_salt`. They stay apart, so that no `cache_salt` can pass for a tenant."""


def item_id(prefix: str, response_id: str, index: int) -> str:
    """Returns the id of an item of a response. The response can be found from it."""
    return f"{prefix}_{response_id.removeprefix('resp_')}_{index}"


class Origin(NamedTuple):
    """Gives a response's tokens, by which an eviction names it, as a change to those of the previous response."""

    scope: Scope
    num_shared: int
    added: Tokens

    @classmethod
    def of(cls, tokens: HeldTokens, previous: "StoredResponse | None") -> "Origin":
        ids = tokens.ids()
        num_shared = common_length(ids, previous.ids()) if previous else 0
        return cls(tokens.scope, num_shared, ids[num_shared:].copy())


@dataclass(eq=False)
class StoredResponse:
    """Holds one link of a chain: only what its request and its reply added, so a chain's size is linear."""

    id: str
    owner: Owner
    previous: "StoredResponse | None"
    added: Transcript
    body: bytes
    input_items: bytes
    origin: Origin | None = None
    used_at: int = field(default_factory=now)
    size: int = 0
    chain_size: int = 0
    holders: int = 0
    """The store's index and the later links that keep it in memory."""

    def chain(self) -> list[Transcript]:
        """Returns the conversation up to and with this response."""
        transcripts = []
        link: StoredResponse | None = self
        while link:
            transcripts.append(link.added)
            link = link.previous
        return transcripts[::-1]

    def ids(self) -> Tokens:
        """Returns the tokens of its prompt and its reply."""
        pieces, end = [np.empty(0, np.int64)], MAX_TOKENS
        link: StoredResponse | None = self
        while link and link.origin and end:
            pieces.append(link.origin.added[: max(end - link.origin.num_shared, 0)])
            end, link = min(end, link.origin.num_shared), link.previous
        return np.concatenate(pieces[::-1])

    @property
    def is_evicted(self) -> bool:
        return self.origin is not None and self.origin.scope.is_evicted(self.ids, self.used_at)


def _estimate_size(response: StoredResponse) -> int:
    messages = response.added.messages
    parts = [part for message in messages for part in message.content]
    objects = len(messages) + len(parts) + len(response.added.tools) + sum(len(each.tool_calls) for each in messages)
    media = sum(len(part.data) for part in parts if isinstance(part, Media))
    tokens = response.origin.added.nbytes if response.origin else 0
    # Text is held twice, as JSON and in messages.
    return 2 * (len(response.body) + len(response.input_items)) + media + tokens + objects * _BYTES_PER_OBJECT


class ResponseStore:
    """Holds the most recently used responses, each for its owner alone. Any thread may use it.

    A response that was evicted or deleted counts against the bytes for as long as a later one goes on from it.
    """

    def __init__(
        self, max_responses: int, max_bytes: int = MAX_STORED_BYTES, evictions: Evictions | None = None
    ) -> None:
        """A response goes when `evictions` cover its prompt."""
        self._max_responses, self._max_bytes = max_responses, max_bytes
        self._by_id: OrderedDict[str, StoredResponse] = OrderedDict()
        self._lock = threading.RLock()
        self.held_bytes = 0
        self._evictions = evictions
        if evictions:
            evictions.listen(self._forget_evicted)

    def _forget_evicted(self) -> None:
        with self._lock:
            for response in [each for each in self._by_id.values() if each.is_evicted]:
                self._release(self._by_id.pop(response.id))

    def hear_of_evictions(self) -> None:
        """Asks the daemon what it has evicted, and forgets that. Call it before a request reads the store."""
        if self._evictions:
            self._evictions.refresh()

    def add(self, response: StoredResponse) -> None:
        """Keeps a response, and evicts others to make room. One whose chain could never fit is not kept."""
        response.size = _estimate_size(response)
        response.chain_size = response.size + (response.previous.chain_size if response.previous else 0)
        if response.chain_size > self._max_bytes:
            return
        with self._lock:
            if response.is_evicted:
                return
            self._by_id[response.id] = response
            self._hold(response)
            while len(self._by_id) > self._max_responses or self.held_bytes > self._max_bytes:
                self._release(self._by_id.popitem(last=False)[1])

    def get(self, response_id: str, owner: Owner) -> StoredResponse:
        """Returns a response. Another tenant's gets the same error as one that never was."""
        with self._lock:
            response = self._by_id.get(response_id)
            if response is None or response.owner != owner:
                raise RequestError(ErrorKind.NOT_FOUND, f"there is no stored response {response_id}")
            self._by_id.move_to_end(response_id)
            response.used_at = now()
            return response

    def delete(self, response_id: str, owner: Owner) -> None:
        """Forgets a response."""
        with self._lock:
            self._release(self._by_id.pop(self.get(response_id, owner).id))

    def resolve(self, items: list[Json], owner: Owner) -> list[Json]:
        """Returns the items, with each `item_reference` replaced by the stored output item that it names."""
        resolved, seen = [], set()
        for item in items:
            if item.get("type") == "item_reference" or item.keys() == {"id"}:
                wanted = str(item.get("id"))
                if wanted in seen:  # A small body could otherwise stand for any amount of text.
                    raise invalid(f"the item {wanted} is referred to twice")
                seen.add(wanted)
                item = self._output_item(wanted, owner)
            resolved.append(item)
        return resolved

    def _output_item(self, wanted: str, owner: Owner) -> Json:
        response = self.get("resp_" + wanted.partition("_")[2].partition("_")[0], owner)
        output: list[Json] = json.loads(response.body)["output"]
        for item in output:
            if item["id"] == wanted:
                return item
        raise RequestError(ErrorKind.NOT_FOUND, f"there is no stored item {wanted}")

    def _hold(self, link: StoredResponse | None) -> None:
        while link:
            link.holders += 1
            if link.holders > 1:
                return
            self.held_bytes += link.size
            link = link.previous

    def _release(self, link: StoredResponse | None) -> None:
        while link:
            link.holders -= 1
            if link.holders:
                return
            self.held_bytes -= link.size
            link = link.previous
