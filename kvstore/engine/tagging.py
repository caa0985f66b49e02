"""Tags a put's new blocks with the conversation that they belong to."""

import copy
import dataclasses
import secrets
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from kvstore.format.records import ID_BYTES, Kind, Record
from kvstore.matching.conversations import Predecessor, PredecessorSearch, turn_of
from kvstore.matching.planner import chains_of
from kvstore.matching.prompt import Prompt
from kvstore.v1 import kvstore_pb2 as pb


def _predecessor(prompt: Prompt, start: pb.PutStart, turn: pb.Turn) -> Predecessor | None:
    found = PredecessorSearch(prompt, start, turn).run()
    if found or not start.HasField("turn"):
        return found
    # A cache that has been quantized, or has passed a threshold, goes on in another chain of the same model and salt.
    others = (chain for chain in chains_of(prompt.tree, start.model) if chain.root.key != prompt.chain.root.key)
    searches = (PredecessorSearch(Prompt(prompt.tree, chain, prompt.tokens), start, turn) for chain in others)
    return next(filter(None, (search.run() for search in searches)), None)


def _tag(prompt: Prompt, start: pb.PutStart, turn: pb.Turn, before: Predecessor | None) -> pb.Tag:
    tag = pb.Tag(prompt_end=turn.prompt_end, message=turn.messages[-1] if turn.messages else 0, is_ahead=start.is_ahead)
    first = before.tag if before and before.tag.question_end else turn
    tag.question_end, tag.own_words_end = first.question_end, first.own_words_end
    if before is None:
        tag.conversation, tag.start = secrets.token_bytes(ID_BYTES), prompt.matched
        return tag
    tag.conversation, tag.start = before.tag.conversation, before.tag.start
    tag.branch = before.tag.branch + (before.is_left_behind or before.block.root != prompt.chain.root.key)
    if start.is_ahead:  # A prediction is part of the turn that it follows.
        tag.prompt_end, tag.message = before.tag.prompt_end, before.tag.message
    return tag


def _tagged(block: Record, tag: pb.Tag) -> Record:
    if block.end <= (tag.question_end or tag.prompt_end):
        # Other chats may keep this block after this one's eviction, and a digest would let a guess be tested.
        tag = copy.copy(tag)
        tag.ClearField("message")
    return dataclasses.replace(block, info=tag.SerializeToString())


class Tagger:
    """Tags blocks, and sees to it that only one put at a time goes on with a conversation.

    `_lock` guards `_going_on`, and no other is taken under it.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._going_on: set[bytes] = set()

    @contextmanager
    def tagging(self, prompt: Prompt, start: pb.PutStart, records: Sequence[Record]) -> Iterator[Sequence[Record]]:
        """Yields a put's new records with their tags. The body is to publish them."""
        if not any(record.kind == Kind.BLOCK for record in records):
            yield records
            return
        turn = turn_of(prompt, start)
        before = _predecessor(prompt, start, turn)
        with self._lock:
            is_taken = before is not None and before.tag.conversation in self._going_on
            tag = _tag(prompt, start, turn, None if is_taken else before)
            self._going_on.add(tag.conversation)
        try:
            yield [_tagged(each, tag) if each.kind == Kind.BLOCK else each for each in records]
        finally:
            with self._lock:
                self._going_on.remove(tag.conversation)
