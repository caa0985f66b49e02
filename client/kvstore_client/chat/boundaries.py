"""Where in a chat's prompt the next request is likely to part from it, found by trying its template."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from kvstore.v1 import kvstore_pb2 as pb
from kvstore_client.caching.planning import CheckpointPlan, PlannedCheckpoint
from kvstore_client.tokens import common_length

Messages = Sequence[dict[str, Any]]

_OTHER_TEXT = "\uffff"
_LONGEST_HEADER_CHARS = 64
_MOST_CHARS_IN_A_TOKEN = 16  # On average over a stretch of text.


@dataclass(frozen=True)
class Chat:
    """Finds where a chat's messages begin among its tokens. It tokenizes only the text's end, which is far quicker."""

    messages: Messages
    num_tokens: int
    render: Callable[[Messages, bool], str]
    """Applies the template, with or without the generation prompt."""
    count_tokens: Callable[[str], int]

    def _shared_chars(self, text: str, messages: Messages) -> int | None:
        try:
            other = self.render(messages, False)
        except Exception:  # Templates raise what they like.
            return None
        return common_length(
            *(np.frombuffer(each.encode("utf-32-le", "surrogatepass"), "<u4") for each in (text, other))
        )

    def _last_message(self, text: str) -> int | None:
        *earlier, last = self.messages
        content = self._shared_chars(text, [*earlier, {**last, "content": _OTHER_TEXT}])
        if not (earlier and content):
            return None
        # Some templates write the last reply of a chat otherwise, which puts this much too early.
        header = self._shared_chars(text, earlier) or 0
        return header if 0 < content - header <= _LONGEST_HEADER_CHARS else content - 1

    def _last_user_turn(self, text: str) -> int | None:
        """Where a tool loop will change when the user speaks again, as its reasoning is dropped."""
        if self.messages[-1].get("role") == "user":
            return None
        more = [{"role": role, "content": _OTHER_TEXT} for role in ("assistant", "user")]
        return self._shared_chars(text, [*self.messages, *more])

    def _end_of_system_prompt(self, text: str) -> int | None:
        system = list(itertools.takewhile(lambda each: each.get("role") in ("system", "developer"), self.messages))
        return self._shared_chars(text, [*system, {"role": "user", "content": _OTHER_TEXT}])

    def checkpoints(self, start: int, finds_system_prompt: bool = False) -> CheckpointPlan:
        """Returns the checkpoints past `start`: before the last message, and after the last user turn."""
        text, plan = self.render(self.messages, True), {}
        for chars, role in (
            (self._last_message(text), pb.Checkpoint.TURN),
            (self._last_user_turn(text), pb.Checkpoint.USER),
        ):
            is_ahead = chars and len(text) - chars <= (self.num_tokens - start) * _MOST_CHARS_IN_A_TOKEN
            if is_ahead and len(text[chars:]) > (_LONGEST_HEADER_CHARS if role == pb.Checkpoint.USER else 0):
                plan[self.num_tokens - self.count_tokens(text[chars:])] = PlannedCheckpoint(role, is_rarely_used=True)
        if finds_system_prompt and (chars := self._end_of_system_prompt(text)) and chars > start:
            # Counted from the front, since images may follow. Its last token may join what comes next.
            plan[self.count_tokens(text[:chars]) - 1] = PlannedCheckpoint(pb.Checkpoint.BRANCH)
        return plan
