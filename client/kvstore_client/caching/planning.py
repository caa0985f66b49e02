"""Where in a prompt to take checkpoints, so that the next turn, a sibling or a second attempt can start there."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire.images import TOKENS_THAT_GO_WITH_AN_IMAGE
from kvstore.wire.limits import BLOCK_TOKENS, USUAL_OPENER_TOKENS
from kvstore_client.caching.cold_run import ColdRun
from kvstore_client.tokens import Tokens

TOKENS_WORTH_A_BRANCH = 16
"""Fewer are only a template's own words."""
TOKENS_WORTH_A_WRITE = 256
"""A checkpoint that spares fewer than this, over the one before it, does not pay for a large state."""

_LONGEST_OPENER_TOKENS = 11
_STEPS_BETWEEN_SAVES = 4
_REWRITTEN_TOKENS = 256


class PlannedCheckpoint(NamedTuple):
    """Says what kind of checkpoint a prefill is to take at some length."""

    role: pb.Checkpoint.Role = pb.Checkpoint.TURN
    is_interval: bool = False
    """It is there so that a long prefill that is killed resumes, and not because prompts part there."""
    is_rarely_used: bool = False
    """Few prompts part there. It is sent before the next is taken, so that it costs the worker no memory."""


CheckpointPlan = dict[int, PlannedCheckpoint]


class Headers(NamedTuple):
    """Holds the tokens that a template writes between the parts of a chat. Each is empty if it writes none."""

    user: Tokens
    assistant: Tokens
    after_tools: Tokens
    """Only if the tools come before the system prompt."""


@dataclass(frozen=True)
class Prompt:
    """Holds a prompt's tokens, and what is known of where later prompts will part from it."""

    tokens: Tokens
    """As the model takes them."""
    ids: Tokens
    """As the store knows them, with images as negative ids."""
    opener: int
    """Where the last tokens begin, which a chat template will drop from the history."""
    system_end: int = 0
    media: Any = None
    """Its images, in the form that the model's `feed` takes."""
    named_checkpoints: Sequence[int] = ()
    """The lengths at which the caller wants checkpoints that last."""
    ends_with_user: bool = False
    message_checkpoints: Callable[[int], CheckpointPlan] | None = None
    """Returns those that a chat's messages call for, past a position. It renders and tokenizes, so it is slow."""
    get_headers: Callable[[], Headers] | None = None
    """Returns the words by which its messages can be found. It must not keep the model alive."""
    ends_in_transient: bool = False
    """Its last message is for this request alone, and the next turn will lack it."""
    own_words_end: int = 0
    """Where the user's first question ends, if an agent's notes come between that and the first reply."""


def opener_start(tokenizer: Any, tokens: Sequence[int] | Tokens) -> int:
    """Returns where a prompt's thinking opener begins; without one, a few tokens before its end."""
    if getattr(tokenizer, "has_thinking", False):
        tail = list(tokens[-_LONGEST_OPENER_TOKENS:])
        if (found := tokenizer.rfind_think_start(tail)) >= 0:
            return len(tokens) - len(tail) + int(found)
    return len(tokens) - USUAL_OPENER_TOKENS


def _likely_forks(prompt: Prompt, start: int, matched: int, of_messages: CheckpointPlan) -> CheckpointPlan:
    ids = prompt.ids
    images = (np.flatnonzero((ids[start + 1 :] < 0) & (ids[start:-1] >= 0)) + start + 1).tolist()
    # Agents rewrite the last lines of a prompt. On a block's edge, the checkpoint adds no rows of its own.
    rewritten_from = (prompt.opener - _REWRITTEN_TOKENS) // BLOCK_TOKENS * BLOCK_TOKENS
    forks = {rewritten_from: PlannedCheckpoint(is_rarely_used=True)} | of_messages
    # An agent that keeps only its latest screenshots drops the oldest next.
    later_images = [at for at in images if at > start + TOKENS_THAT_GO_WITH_AN_IMAGE]
    if len(later_images) > 1:
        forks.setdefault(later_images[0] - TOKENS_THAT_GO_WITH_AN_IMAGE, PlannedCheckpoint(is_rarely_used=True))
    # A prompt often parts from its own last reply, so the daemon judges whether that fork is one to keep.
    for at in (*images[-1:], matched):
        forks[at] = PlannedCheckpoint(forks.get(at, PlannedCheckpoint()).role)
    forks[prompt.system_end] = PlannedCheckpoint(pb.Checkpoint.BRANCH)
    return forks


def plan_checkpoints(
    prompt: Prompt, cold: ColdRun, start: int, matched: int, cuts_anywhere: bool, of_messages: CheckpointPlan
) -> CheckpointPlan:
    """Chooses the checkpoints of a prefill from `start`, whose first `matched` tokens are a stored prompt's."""
    opener, interval = prompt.opener, cold.step_size * _STEPS_BETWEEN_SAVES
    intervals = range(start + interval, opener - cold.step_size, interval)
    plan = dict.fromkeys(intervals, PlannedCheckpoint(is_interval=True))
    plan[opener] = PlannedCheckpoint(pb.Checkpoint.USER if prompt.ends_with_user else pb.Checkpoint.TURN)
    if not cuts_anywhere:
        forks = _likely_forks(prompt, start, matched, of_messages)
    else:  # Its rows serve any length, but for the float ones, which are gone once the cache is quantized.
        forks = {at: PlannedCheckpoint() for at in (matched, prompt.system_end) if at < (cold.float_end or 0)}
    plan |= {at: each for at, each in forks.items() if start + TOKENS_WORTH_A_BRANCH <= at < opener}
    plan |= dict.fromkeys(prompt.named_checkpoints, PlannedCheckpoint(pb.Checkpoint.PUT))
    if cold.is_past_threshold:  # Nothing later can be kept.
        plan = {cold.reusable_length: PlannedCheckpoint()} | plan
    moved = {cold.last_boundary(prompt.ids, at): each for at, each in plan.items()}
    return {at: each for at, each in moved.items() if at > start}
