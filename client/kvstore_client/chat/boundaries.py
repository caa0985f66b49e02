"""Where in a chat's prompt the next request is likely to part from it, found by trying its template."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire.errors import InvalidInput
from kvstore_client.caching.planning import CheckpointPlan, PlannedCheckpoint
from kvstore_client.chat.blocks import Blocks
from kvstore_client.chat.per_model import per_model
from kvstore_client.chat.templates import TemplateMessage
from kvstore_client.models.loaded import ChatModel
from kvstore_client.tokens import Tokens, as_tokens, common_length

Messages = Sequence[TemplateMessage]

_OTHER_TEXT = "\uffff"
_LONGEST_HEADER_CHARS = 64
_MOST_CHARS_IN_A_TOKEN = 16  # On average over a stretch of text.


@per_model
def _added_tokens(model: ChatModel) -> dict[int, str]:
    added = getattr(model.tokenizer, "added_tokens_decoder", {})
    return {token: str(text) for token, text in added.items() if str(text).strip()}


def _last_of(role: str, messages: Messages) -> int | None:
    return next((index for index in reversed(range(len(messages))) if messages[index]["role"] == role), None)


@dataclass(frozen=True)
class Boundaries:
    """Finds where a chat's messages begin among its tokens, without tokenizing the chat again."""

    model: ChatModel
    messages: Messages
    render: Callable[[Messages, bool], str]
    """Applies the template, with or without the generation prompt."""
    text: str
    tokens: Tokens
    first_transient: int | None = None

    def system_end(self, num_messages: int) -> int:
        """Returns how many tokens any other chat with these first messages and these tools begins with."""
        chars = self._shared_chars(self.text, [*self.messages[:num_messages], {"role": "user", "content": _OTHER_TEXT}])
        return self._by_added_token(chars) or self._from_the_front(chars)

    def checkpoints(self, blocks: Blocks, start: int) -> CheckpointPlan:
        """Returns those past `start`, of the blocks and of the messages.

        The latter are before the last message, after the last user turn, and before a transient message.
        """
        most_chars = (len(self.tokens) - start) * _MOST_CHARS_IN_A_TOKEN
        places = [
            (self._message_start(len(self.messages) - 1), PlannedCheckpoint(is_rarely_used=True)),
            (self._last_user_turn(most_chars), PlannedCheckpoint(pb.Checkpoint.USER, is_rarely_used=True)),
            (self._message_start(self.first_transient or 0), PlannedCheckpoint()),
        ]
        plan = {
            self._by_added_token(chars) or self._from_the_back(chars) or self._from_the_front(chars): checkpoint
            for chars, checkpoint in places
            if chars and len(self.text) - chars <= most_chars
        }
        plan |= blocks.checkpoints(start, len(self.text) - most_chars)
        return {at: checkpoint for at, checkpoint in plan.items() if at > start}

    def _rendered(self, messages: Messages, opens_reply: bool) -> str:
        try:
            return self.render(messages, opens_reply)
        except InvalidInput:
            return ""

    def _shared_chars(self, text: str, messages: Messages) -> int:
        other = self._rendered(messages, False)
        first, second = (np.frombuffer(each.encode("utf-32-le"), "<u4") for each in (text[: len(other)], other))
        return common_length(first, second)

    def _start_in(self, text: str, earlier: Messages, message: TemplateMessage) -> int:
        content = self._shared_chars(text, [*earlier, {**message, "content": _OTHER_TEXT}])
        # Some templates write the last reply of a chat otherwise, which puts this much too early.
        header = self._shared_chars(text, earlier)
        return header if 0 < content - header <= _LONGEST_HEADER_CHARS else max(content - 1, 0)

    def _message_start(self, index: int) -> int:
        """Tries the template on the latest exchange alone, if it ends as the whole chat does."""
        if not index:
            return 0
        earlier, later = self.messages[:index], self.messages[index:]
        reply = _last_of("assistant", earlier)
        question = _last_of("user", earlier[:reply]) if reply else None
        if question is not None:
            exchange = [earlier[question], *earlier[reply:]]
            text = self._rendered([*exchange, *later], True)
            if (chars := self._start_in(text, exchange, later[0])) and self.text.endswith(text[chars:]):
                return len(self.text) - len(text) + chars
        return self._start_in(self.text, earlier, later[0])

    def _last_user_turn(self, most_chars: int) -> int:
        """Where a tool loop will change when the user speaks again, as its reasoning is dropped."""
        loop = self.messages[(_last_of("user", self.messages) or 0) + 1 :]
        if not loop or sum(len(each["content"]) for each in loop) > most_chars:
            return 0
        more = [{"role": role, "content": _OTHER_TEXT} for role in ("assistant", "user")]
        chars = self._shared_chars(self.text, [*self.messages, *more])
        return chars if len(self.text) - chars > _LONGEST_HEADER_CHARS else 0

    def _encode(self, text: str) -> Tokens:
        return as_tokens(self.model.tokenizer.encode(text, add_special_tokens=False))

    def _by_added_token(self, chars: int) -> int:
        """Counts from a mark of the template just before. Its nth place in the text is its nth among the tokens."""
        added = _added_tokens(self.model)
        nearby = self._encode(self.text[max(chars - _LONGEST_HEADER_CHARS, 0) : chars]) if chars else self.tokens[:0]
        for index in reversed(range(len(nearby))):
            if mark := added.get(int(nearby[index])):
                places, before = np.flatnonzero(self.tokens == nearby[index]), self.text.count(mark, 0, chars)
                if before and len(places) == self.text.count(mark):  # An image's mark has become many tokens.
                    at = int(places[before - 1])
                    return at + common_length(nearby[index:], self.tokens[at:])
        return 0

    def _from_the_back(self, chars: int) -> int:
        """Returns 0 if media follow, since they have more tokens than their text."""
        tail = self._encode(self.text[chars:])
        at = len(self.tokens) - len(tail)
        return at if at > 0 and np.array_equal(tail[1:], self.tokens[at + 1 :]) else 0

    def _from_the_front(self, chars: int) -> int:
        return common_length(self.model.encode(self.text[:chars], (), {}, True).tokens, self.tokens) if chars else 0
