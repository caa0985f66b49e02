"""Asks the daemon under which id it keeps a model: its digest, or the id that release 0.2.0.dev0 gave it."""

import math
import time
from collections.abc import Callable

from kvstore.v1 import kvstore_pb2 as pb
from kvstore_client.transport.link import Link

_SECONDS_BETWEEN_QUESTIONS = 30.0  # A file of that release may be loaded, or the daemon may get another store.


class IdInStore:
    """Holds the id that the store has for one digest. Until the daemon has answered, that is the digest itself."""

    def __init__(self, request: pb.IdentifyRequest, is_former_sure: Callable[[], bool]) -> None:
        self.request, self._is_former_sure = request, is_former_sure
        self.own_id = self.value = request.model.id
        self._ask_at, self._is_settled = -math.inf, False

    def note_vocabulary(self, vocabulary: str) -> None:
        """Has the next `settle` tell the daemon of the tokenizer."""
        if vocabulary != self.request.vocabulary:
            self.request.vocabulary, self._ask_at = vocabulary, -math.inf

    def _request(self, with_parts: bool) -> pb.IdentifyRequest:
        whole = self.request
        ids = {name: getattr(whole, name) for name in ("model", "former_id", "is_former_sure", "is_draft")}
        return whole if with_parts else pb.IdentifyRequest(**ids)

    def settle(self, link: Link) -> None:
        """Asks the daemon, unless it has given a firm answer lately."""
        is_due = time.monotonic() >= self._ask_at
        if self._is_settled and not is_due:
            return
        response = link.identify(self._request(with_parts=is_due))
        if response and response.has_former:  # Only now is it worth finding out.
            self.request.is_former_sure = self._is_former_sure()
            if not self.request.is_former_sure:
                self.request.former_id = ""
            response = link.identify(self.request)
        if response:
            self.value, self._is_settled = response.id, response.is_settled
            self._ask_at = time.monotonic() + _SECONDS_BETWEEN_QUESTIONS if is_due else self._ask_at
