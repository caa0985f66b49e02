"""Computes again, after an upgrade that changed a model's code, its pinned prompts and its system prompts."""

import hashlib
import logging
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire.errors import KVStoreError
from kvstore_client.api.backend.jobs import Job
from kvstore_client.caching.planning import TOKENS_WORTH_A_BRANCH, Prompt
from kvstore_client.caching.scope import Scope
from kvstore_client.chat.request import ChatRequest, Message
from kvstore_client.runtime.sequence import Ahead
from kvstore_client.tokens import Tokens, common_length

log = logging.getLogger("kvstore_client")


def user_header(encode: Callable[[ChatRequest], Tokens]) -> Tokens:
    """Returns the tokens that the template writes between a system prompt and the user's words."""

    def before_the_words(*earlier: Message) -> Tokens:
        first, second = (encode(ChatRequest(messages=(*earlier, Message("user", (text,))))) for text in ("A", "1"))
        return first[: common_length(first, second)]

    one, other = (before_the_words(Message("system", (text,))) for text in ("Be brief", "Answer in 3"))
    return one[len(one) - common_length(one[::-1], other[::-1]) :]


def _system_prompt_of(tokens: Tokens, header: Tokens) -> Tokens:
    """Returns a conversation up to its first user's words. It is empty if the template has no header to go by."""
    if not 0 < len(header) <= len(tokens):
        return tokens[:0]
    found = np.flatnonzero((np.lib.stride_tricks.sliding_window_view(tokens, len(header)) == header).all(axis=1))
    return tokens[: found[0] + len(header) if len(found) else 0]


class Recompute(Job):
    """Goes through the outdated prompts of one salt. It asks the daemon before each, since any may be evicted."""

    def __init__(self, salt: str | None) -> None:
        super().__init__(salt)
        self._tried: set[bytes] = set()
        self._running = b""

    def next_prompt(self, scope: Scope, header: Callable[[], Tokens]) -> tuple[Prompt, Ahead] | None:
        """Returns the next prompt that the store lacks, or None. Any thread may call it."""
        with suppress(KVStoreError):
            for each in scope.link.outdated(scope.model).prompts:
                tokens = np.frombuffer(each.tokens, np.int64)
                tokens = _system_prompt_of(tokens, header()) if each.is_conversation else tokens
                length, self._running = len(tokens), hashlib.sha256(tokens.tobytes()).digest()
                if self._running in self._tried or length < (1 if each.is_pinned else TOKENS_WORTH_A_BRANCH):
                    continue
                if scope.lookup(scope.query(tokens, length)).longest < length:
                    ids = np.append(tokens, tokens[-1])  # A prompt's last token is left to its reply.
                    role = pb.Checkpoint.PUT if each.is_pinned else pb.Checkpoint.BRANCH
                    return Prompt(ids, ids, len(ids)), Ahead(length, role=role)
                self._tried.add(self._running)
        return None

    def on_end(self, error: Exception | None) -> None:
        self._tried.add(self._running)
        if error:
            log.info("gave up an outdated prompt: %s", type(error).__name__)
        else:
            log.info("computed %s tokens again after the upgrade", f"{sum(map(len, self.computed)):,}")
        self.computed.clear()
