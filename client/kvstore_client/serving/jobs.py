"""A request in the scheduler's hands."""

import dataclasses
from concurrent.futures import Future
from dataclasses import dataclass, field

import numpy as np

from kvstore.wire.images import before_image
from kvstore_client.generation.claim import Claim
from kvstore_client.generation.stops import TOKENS_WORTH_A_BRANCH, Prompt
from kvstore_client.generation.turn import Turn
from kvstore_client.results import Saved
from kvstore_client.scope import Scope
from kvstore_client.serving.requests import Request, Task
from kvstore_client.tokens import common_length


@dataclass(eq=False)
class Job:
    """It is waiting while it has no turn, and then prefilling until that turn `is_prefilled`, and then decoding."""

    request: Request
    task: Task
    scope: Scope
    prompt: Prompt
    turn: Turn | None = None
    leader: "Job | None" = None
    """A job that is computing the first `shared` tokens of this one's prompt."""
    shared: int = 0
    claim: Claim | None = None
    awaited_save: Future[Saved] | None = None
    save_deadline: float | None = None
    earlier_reply: list[int] = field(default_factory=list)
    """What was sent before the job was started again."""
    was_restarted: bool = False

    @property
    def tokens_left(self) -> int:
        """For the present turn, from its start."""
        return self.task.max_tokens - len(self.earlier_reply)

    def shared_ahead_of(self, other: "Job") -> int:
        """How many leading tokens the two prompts share, if the other job has yet to compute enough of them; or 0."""
        if other.turn is None or other.scope.key != self.scope.key:
            return 0
        mine, theirs = self.prompt.ids, other.prompt.ids
        shared = min(common_length(mine, theirs), len(mine) - 1, len(theirs) - 1)
        shared = before_image(theirs, before_image(mine, shared))
        return shared if shared >= other.turn.length + TOKENS_WORTH_A_BRANCH else 0

    def end_claim(self, saving: Future[Saved] | None = None) -> None:
        claim, self.claim = self.claim, None
        if claim:
            claim.close_after(saving)

    def restart(self, sent: list[int]) -> None:
        """Back to waiting, with what it has replied as part of its prompt."""
        tokens, ids = (np.append(each, np.array(sent, np.int64)) for each in (self.prompt.tokens, self.prompt.ids))
        self.prompt = dataclasses.replace(self.prompt, tokens=tokens, ids=ids, message_stops=None)
        self.earlier_reply += sent
        self.end_claim()
        self.turn, self.save_deadline, self.was_restarted = None, None, True
