"""What a conversation is.

A conversation is a series of requests, each of which goes on from the one before. The first request to go on from
a turn continues its conversation. Any other begins a new one, as after an edit or a regenerated reply.

That is decided once, when a put stores new blocks, and each of them is *tagged* with the answer. A conversation is
then all the *tips* that have its tag: the last block of its latest turn, and those of the branches that it has left
behind, such as a reply that the next turn dropped or a tool loop that the template has laid out anew.
"""

import bisect
import itertools
from collections.abc import Container, Iterator
from contextlib import suppress
from typing import NamedTuple

from google.protobuf.message import DecodeError

from kvstore.format.records import ID_BYTES, Kind, Record, cell_of, common_tokens, record_key
from kvstore.matching.prompt import Prompt
from kvstore.matching.tree import Tree
from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire.limits import BLOCK_TOKENS, TOKEN_BYTES, USUAL_OPENER_TOKENS

_MOST_TIPS_SEARCHED = 1024
_TOKENS_BEYOND_CHANCE = 12  # Two replies seldom end with so many alike.
_IN_A_PROMPT = (pb.Checkpoint.TURN, pb.Checkpoint.USER)
_MADE_TO_START_FROM = (pb.Checkpoint.PUT, pb.Checkpoint.BRANCH)


def tag_of(block: Record) -> pb.Tag:
    """Returns a block's tag. One that has none, as from before 0.2.0, stands for a conversation of its own."""
    with suppress(DecodeError):
        if len((tag := pb.Tag.FromString(block.info)).conversation) == ID_BYTES:
            return tag
    return pb.Tag(conversation=block.key[:ID_BYTES], prompt_end=block.end)


def tips_below(tree: Tree, block: Record, skipped: Container[bytes] = ()) -> Iterator[Record]:
    """Yields the blocks from this one down that have no block after them, but for those at or below `skipped`."""
    stack = [iter([block])]
    while stack:
        if (current := next(stack[-1], None)) is None:
            stack.pop()
        elif current.key not in skipped:
            children = tree.children(current.key, Kind.BLOCK) if current.is_anchor else iter(())
            if (first := next(children, None)) is None:
                yield current
            else:
                stack.append(itertools.chain([first], children))


def is_covered(tree: Tree, block: Record) -> bool:
    """Returns True if a longer block begins with this one's tokens, so that it ends nothing."""
    return any(other.key != block.key for other in tree.sharing(block.parent, Kind.BLOCK, block.tokens))


def tips_answering(prompt: Prompt) -> Iterator[Record]:
    """Yields the tips of the requests that these tokens hold the whole prompt of, and do not part from.

    What a caller has put is no request, and a block without a tag does not say where its prompt ended.
    """
    if not prompt.matched or prompt.diverges:
        return
    cell = cell_of(prompt.matched)
    for block in prompt.tree.sharing(prompt.anchor(cell), Kind.BLOCK, prompt.cell_tokens(cell, prompt.matched)):
        for tip in tips_below(prompt.tree, block):
            if tip.info and tag_of(tip).prompt_end <= prompt.matched and not _was_put(prompt.tree, tip):
                yield tip


def checkpoint_key_of(block: Record) -> bytes:
    """Returns the key of the checkpoint at a block's end, stored or not."""
    return record_key(block.parent, block.tokens, Kind.CHECKPOINT, 0, block.start)


def _was_put(tree: Tree, tip: Record) -> bool:
    ending = tree.find(checkpoint_key_of(tip))
    return ending is not None and ending.checkpoint().role == pb.Checkpoint.PUT


class Predecessor(NamedTuple):
    """Describes a stored tip from which a put may go on."""

    block: Record
    tag: pb.Tag
    fork: int
    """How many of its tokens the put begins with."""

    @property
    def is_left_behind(self) -> bool:
        """Returns True if the put does not hold all of it."""
        return self.fork < self.block.end

    @property
    def reply_tokens_shared(self) -> int:
        """Returns how much of its reply the put has, from the start."""
        return max(self.fork - self.tag.prompt_end, 0)

    @property
    def recency(self) -> tuple[int, int]:
        """Returns what orders the tips of one conversation, the latest last."""
        return self.tag.branch, self.block.created


def turn_of(prompt: Prompt, start: pb.PutStart) -> pb.Turn:
    """Returns the request that a put comes from. If its client does not say, a reply answers the last prompt stored."""
    if start.HasField("turn"):
        return start.turn
    role = start.checkpoint.role
    asked = _last_prompt_end(prompt) if role == pb.Checkpoint.REPLY else None
    return pb.Turn(prompt_end=asked or prompt.length, question_end=prompt.length if role == pb.Checkpoint.USER else 0)


def _last_prompt_end(prompt: Prompt) -> int | None:
    """Returns the length of the last checkpoint along the prompt, if a request's prompt ended there."""
    last = next(prompt.checkpoints(0, prompt.matched), None)
    return last.end if last and last.checkpoint().role in _IN_A_PROMPT else None


def _length_of_ending_in(tokens: bytes, searched: bytes) -> int:
    """Returns how many of the last tokens occur together in `searched`."""

    def is_lacking(count: int) -> bool:
        return tokens[-count * TOKEN_BYTES :] not in searched

    return bisect.bisect_left(range(1, len(tokens) // TOKEN_BYTES + 1), True, key=is_lacking)


class PredecessorSearch:
    """Finds the tip that a put goes on from, among the branches that leave the put's tokens."""

    def __init__(self, prompt: Prompt, start: pb.PutStart, turn: pb.Turn) -> None:
        self._prompt, self._turn = prompt, turn
        self._is_callers_put = not start.HasField("turn") and start.checkpoint.role == pb.Checkpoint.PUT
        self._message = turn.messages[-1] if turn.messages else 0
        # A prediction ends before its new message.
        self._earlier_messages = set(turn.messages if start.is_ahead else turn.messages[:-1]) - {0}

    def run(self) -> Predecessor | None:
        """Returns that tip, or None if the put begins a conversation."""
        if (extended := self._extended_tip()) and self._goes_on_from(extended):
            return extended
        candidates, furthest = self._among_branches()
        if not candidates:
            return None
        # Chats with the same first message differ in their replies, so the put's own is the one whose reply it has.
        best = max(candidates, key=lambda tip: (tip.reply_tokens_shared + self._ending_held(tip), tip.fork))
        # An edit has more of the chat that it was made in, and has only the first message of such a sibling.
        explained_by_others = self._prompt.matched - furthest
        has_its_reply = self._ending_held(best) >= min(explained_by_others, _TOKENS_BEYOND_CHANCE)
        return best if has_its_reply or self._only_drops_the_middle(best) else None

    def _extended_tip(self) -> Predecessor | None:
        """Returns the tip that the put begins with, if nothing else goes on from there."""
        prompt = self._prompt
        last = prompt.block_at(prompt.matched - 1) if prompt.matched else None
        if last is None or last.end != prompt.matched or is_covered(prompt.tree, last):
            return None
        return None if any(prompt.tree.children(last.key, Kind.BLOCK)) else Predecessor(last, tag_of(last), last.end)

    def _earliest_fork(self) -> int:
        """Returns how much the put must share with the turn before it. Before that, any number of chats may part."""
        prompt, turn = self._prompt, self._turn
        is_another_reply_to_a_stored_prompt = turn.prompt_end <= prompt.matched
        if self._is_callers_put or is_another_reply_to_a_stored_prompt:
            return prompt.length
        if turn.messages and turn.question_end:
            return turn.question_end
        return _last_prompt_end(prompt) or prompt.length

    def _among_branches(self) -> tuple[list[Predecessor], int]:
        """Returns the latest tip of each conversation that the put may go on from.

        It also returns how many of the put's tokens those conversations have, on any of their branches.
        """
        latest: dict[bytes, Predecessor] = {}
        furthest: dict[bytes, int] = {}
        candidates: list[Predecessor] = []
        earliest, room = self._earliest_fork(), _MOST_TIPS_SEARCHED
        for cell in range(self._prompt.matched // BLOCK_TOKENS, -1, -1):
            if earliest > min(self._prompt.matched, (cell + 1) * BLOCK_TOKENS):
                break
            tips = list(itertools.islice(self._tips_leaving(cell, earliest), room))
            if not (room := room - len(tips)):
                break  # The put's own may be among those of this cell that were not looked at, so none of them counts.
            if not tips:
                continue
            for tip in tips:
                its_id = tip.tag.conversation
                latest[its_id] = max(latest.get(its_id, tip), tip, key=lambda each: each.recency)
                furthest[its_id] = max(furthest.get(its_id, 0), tip.fork)
            candidates = list(filter(self._goes_on_from, latest.values()))
            # Once a request's whole prompt has been found, only other replies to that prompt can do better.
            held = (tip.tag.prompt_end for tip in candidates if tip.fork >= tip.tag.prompt_end and not tip.tag.is_ahead)
            earliest = max([earliest, *held])
        return candidates, max((furthest[tip.tag.conversation] for tip in candidates), default=0)

    def _tips_leaving(self, cell: int, earliest: int) -> Iterator[Predecessor]:
        """Yields the tips of the branches that part from the put in one cell, at `earliest` or later."""
        prompt, first = self._prompt, cell * BLOCK_TOKENS
        tokens = prompt.cell_tokens(cell)
        shared = tokens[: max(earliest - first, 0) * TOKEN_BYTES]
        for block in prompt.tree.sharing(prompt.anchor(cell), Kind.BLOCK, shared):
            if not (block.is_anchor and block.tokens == tokens):
                fork = first + common_tokens(block.tokens, tokens)
                yield from (Predecessor(tip, tag_of(tip), fork) for tip in tips_below(prompt.tree, block))

    def _goes_on_from(self, tip: Predecessor) -> bool:
        """Returns True if the put may come from the tip's own request, or from the one after it."""
        tag = tip.tag
        if not tip.is_left_behind:
            is_same_request = tag.prompt_end == self._turn.prompt_end and tag.message in (0, self._message)
            if is_same_request:
                return True
            ending = self._prompt.checkpoint_at(tip.fork)
            if ending and ending.checkpoint().role in _MADE_TO_START_FROM and not self._is_callers_put:
                return False  # It is a system prompt or a document, on which any number of chats may begin.
        holds_its_prompt = tag.prompt_end <= tip.fork and tag.prompt_end < self._turn.prompt_end
        if (
            tag.message and not tag.question_end
        ):  # No chat: what it lacks of the prompt's end may be a question's words.
            return holds_its_prompt and (tag.message == self._message or tip.reply_tokens_shared >= USUAL_OPENER_TOKENS)
        # A template may lay a turn out anew once another follows it, but it leaves the user's words alone.
        return holds_its_prompt or (tag.message in self._earlier_messages and tip.fork >= tag.question_end)

    def _last_tokens(self, tip: Predecessor) -> bytes:
        """Leaves out the very last, since a template may close a reply with another token than the model did."""
        parent = self._prompt.tree.find(tip.block.parent)
        return ((parent.tokens if parent else b"") + tip.block.tokens)[:-TOKEN_BYTES]

    def _ending_held(self, tip: Predecessor) -> int:
        """Counts the tip's last tokens that the put has too, even if it has dropped some before them.

        A put in the middle of a prompt may stop short of those, and then its own last tokens count.
        """
        ending, tokens = self._last_tokens(tip), self._prompt.tokens
        held = _length_of_ending_in(ending, tokens[max(tip.fork * TOKEN_BYTES - len(ending), 0) :])
        if self._prompt.length < self._turn.prompt_end:
            return max(held, _length_of_ending_in(tokens[tip.fork * TOKEN_BYTES :][-len(ending) :], ending))
        return held

    def _only_drops_the_middle(self, tip: Predecessor) -> bool:
        """Returns True if the put goes on from the fork with the tip's last tokens, however few those are."""
        ending, rest = self._last_tokens(tip), self._prompt.tokens[tip.fork * TOKEN_BYTES :]
        return any(rest.startswith(ending[-count * TOKEN_BYTES :]) for count in range(1, _TOKENS_BEYOND_CHANCE + 1))
