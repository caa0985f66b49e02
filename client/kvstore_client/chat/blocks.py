"""Checkpoints between the blocks of text that a client has sent, which are looked up in the rendered prompt."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from kvstore_client.caching.planning import (
    TOKENS_WORTH_A_BRANCH,
    TOKENS_WORTH_A_WRITE,
    CheckpointPlan,
    PlannedCheckpoint,
)
from kvstore_client.caching.preamble import changing_lines, plan_preamble, tokens_before
from kvstore_client.chat.request import MarkedText, Message
from kvstore_client.tokens import Tokens

_MOST_BLOCKS = 64
_MOST_MARKS = 4  # As on Anthropic's API.


class _Block(NamedTuple):
    start: int
    end: int
    is_system: bool
    is_marked: bool


def _texts(message: Message) -> Iterator[str]:
    return (part for part in message.content if isinstance(part, str) and part and not part.isspace())


def _preamble(messages: Sequence[Message]) -> list[Message]:
    return list(itertools.takewhile(lambda each: each.role != "assistant", messages))


@dataclass(frozen=True)
class Blocks:
    """Finds where other chats will part from this one's preamble, and where its client has put marks."""

    tokenizer: Any
    messages: Sequence[Message]
    num_system_messages: int
    text: str
    tokens: Tokens
    system_end: int

    def checkpoints(self, start: int, first_char: int) -> CheckpointPlan:
        """Returns those past `start`, a token that lies at or after `first_char`."""
        preamble = _preamble(self.messages)
        later_marks = self._marks(self._later_marks(self.messages[len(preamble) :], first_char))
        plan = {at: PlannedCheckpoint(is_rarely_used=True) for at in later_marks if at > start}
        blocks = list(self._find(preamble))
        if not blocks or blocks[-1].end <= first_char or 0 < self._tokens_before(blocks[-1].end) <= start:
            return plan
        marks = self._marks([each.end for each in blocks if each.is_marked][-_MOST_MARKS:])
        marks = [at for at in marks if abs(at - self.system_end) >= TOKENS_WORTH_A_BRANCH]
        likely = [self.system_end, *marks, *map(self._tokens_before, self._likely_forks(blocks))]
        return plan | plan_preamble(start, likely, (self._tokens_before(each.end) for each in blocks[:-1]))

    def own_words_end(self, as_sent: Sequence[Message]) -> int:
        """Returns the token at which the user's first question ends, if messages of other roles follow it; or else 0.

        Claude Code puts its notes on the folder and the date there, and many templates show those as the user's too.
        """
        preamble = _preamble(as_sent)
        words = [text.strip() for each in preamble if each.role == "user" for text in _texts(each)]
        if not words or preamble[-1].role == "user":
            return 0
        blocks = self._find(_preamble(self.messages))
        ends = [each.end for each in blocks if self.text[each.start : each.end] == words[-1]]
        return self._tokens_before(ends[-1]) if ends else 0

    def _marks(self, places: list[int]) -> list[int]:
        """Leaves out any near the prompt's end, which has checkpoints of its own. Clients put their last mark there."""
        return [at for at in map(self._tokens_before, places) if at < len(self.tokens) - TOKENS_WORTH_A_WRITE]

    def _tokens_before(self, chars: int) -> int:
        return tokens_before(self.tokenizer, self.text, chars, self.tokens)

    def _find(self, preamble: Sequence[Message]) -> Iterator[_Block]:
        """Yields the blocks that the template has left as they were, but for the space around them."""
        # A short first block may also be a word among the tools, which the whole message is not.
        first = "".join(part for each in preamble[:1] for part in each.content if isinstance(part, str))
        position = max(self.text.find(first.strip()), 0)
        texts = ((index, text) for index, message in enumerate(preamble) for text in _texts(message))
        for index, text in itertools.islice(texts, _MOST_BLOCKS):
            if (found := self.text.find(bare := text.strip(), position)) >= 0:
                position = found + len(bare)
                yield _Block(found, position, index < self.num_system_messages, isinstance(text, MarkedText))

    def _likely_forks(self, blocks: list[_Block]) -> list[int]:
        """Returns the end of any tools that come first, the lines that change, and where the user's words begin."""
        system = [each for each in blocks if each.is_system]
        context, question = blocks[len(system) : -1], blocks[len(system) :][-1:]
        parts = (part for part in (system, context) if part)
        lines = (at for part in parts for at in changing_lines(self.text, part[0].start, part[-1].end))
        return [blocks[0].start, *lines, *(each.start for each in question)]

    def _later_marks(self, messages: Sequence[Message], first_char: int) -> list[int]:
        """Returns the ends of the last marked blocks."""
        parts = (part for each in reversed(messages) for part in reversed(each.content))
        marked = (part.strip() for part in parts if isinstance(part, MarkedText))
        places = ((self.text.rfind(text, max(first_char - len(text), 0)), len(text)) for text in marked)
        return [found + length for found, length in itertools.islice(places, _MOST_MARKS) if found >= 0]
