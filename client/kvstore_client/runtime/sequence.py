"""A request in the scheduler's hands. It is data: the scheduler and its steps act on it."""

import enum
import time
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import mlx.core as mx
import numpy as np

from kvstore.v1 import kvstore_pb2 as pb
from kvstore_client.caching.cold_run import ColdRun
from kvstore_client.caching.conversation import Conversation
from kvstore_client.caching.lifecycle import CacheLifecycle, CacheSpec
from kvstore_client.caching.parking import Task
from kvstore_client.caching.planning import Prompt
from kvstore_client.caching.resuming import Reuse
from kvstore_client.models.protocol import Feed, Model, OwnDecoding
from kvstore_client.runtime.sampling import Sampler, Token
from kvstore_client.tensors.layers import Cache
from kvstore_client.tokens import Tokens

# A request that arrives waits for the rest of a step of work ahead.
_USUAL_STEP_SECONDS, _LONGEST_STEP_SECONDS = 0.1, 0.18
_TOKENS_OF_AN_EFFICIENT_STEP = 16
"""Every step reads the weights, so one of fewer tokens takes nearly as long. It is worth the longer wait."""
_MOST_STEP_GROWTH = 4


class Listener(Protocol):
    """Hears what becomes of one request, on the model's thread. An error that it raises ends that request."""

    def on_progress(self, done: int) -> None:
        """Takes the number of prompt tokens that this or another worker has computed."""

    def on_start(self, reuse: Reuse) -> None:
        """Takes what was reused, just before the first step."""

    def on_token(self, token: Token) -> bool:
        """Takes the reply's next token, and returns whether that was the last."""

    def on_end(self, error: Exception | None) -> None:
        """Takes the request's end, unless it was cancelled."""


@dataclass(frozen=True)
class DecodeOptions:
    """Says how a reply is to be generated."""

    sampler: Sampler
    max_tokens: int
    """Negative for no limit. It bounds the drafts; the listener ends the reply."""
    num_draft_tokens: int = 0
    may_miss_tokens: bool = False
    """The reply is streamed to a client, which will not have seen its last tokens if it hangs up."""


@dataclass
class Ahead:
    """Marks a sequence as work ahead. It ends early in its prompt, as if it had been cancelled there."""

    length: int
    only_restores: bool = False
    """It ends with as much of `length` as is stored. The prompt's images are not at hand, so nothing is computed."""
    role: pb.Checkpoint.Role = pb.Checkpoint.REPLY
    """Of the checkpoint at `length`. Like a reply, a prediction is what the next turn may keep or drop."""
    step_tokens: int = 2
    is_paused: bool = False
    has_given_way: bool = False
    """A request came while its cache was being opened. It is cancelled once that is open, so its job is not done."""

    def note_step(self, num_tokens: int, seconds: float) -> None:
        """Sizes the next step by the last, since tokens take longer as the prompt grows."""
        speed = num_tokens / seconds
        fitting = max(speed * _USUAL_STEP_SECONDS, min(speed * _LONGEST_STEP_SECONDS, _TOKENS_OF_AN_EFFICIENT_STEP))
        self.step_tokens = max(min(int(fitting), self.step_tokens * _MOST_STEP_GROWTH), 1)


class Stage(enum.Enum):
    """Names how far a sequence has got. In the first three its task may be parked."""

    QUEUED = enum.auto()
    OPENING = enum.auto()
    PREFILLING = enum.auto()
    DECODING = enum.auto()
    ENDED = enum.auto()


@dataclass
class Progress:
    """Counts a prompt's tokens for whoever is watching. The scheduler decides nothing by it."""

    made_at: float = field(default_factory=time.monotonic)
    reused: int | None = None
    """None until the cache is open."""
    done: int = 0
    """Unlike a sequence's length, it leaves out a step that has been traced and is still being computed."""
    step_end: int = 0
    done_by_other: int | None = None
    """How far the leader or the other worker has got; None while it waits for neither."""


class Drawn(NamedTuple):
    """Holds a token that has been sampled and not yet fed to the model. Both arrays may still be lazy."""

    tokens: mx.array
    """Those of all the sequences that took the step together."""
    row: int
    logprobs: mx.array

    @property
    def token(self) -> mx.array:
        return self.tokens if len(self.tokens) == 1 else self.tokens[self.row : self.row + 1]


@dataclass(eq=False)
class Sequence:
    """Holds one prompt, its reply so far, and where both stand."""

    model: Model
    spec: CacheSpec
    prompt: Prompt
    """After a restart, with the reply up to there."""
    options: DecodeOptions | None
    """None to compute and store the prompt, with no reply."""
    listener: Listener
    draft: Model | None = None
    returned_cache: Cache | None = None
    """A list that gets the cache at the end, in place of the live caches."""
    ahead: Ahead | None = None

    stage: Stage = Stage.QUEUED
    progress: Progress = field(default_factory=Progress)
    task: Task | None = None
    """What it must finish before its next step."""
    cold: ColdRun = field(init=False)
    life: CacheLifecycle = field(init=False)
    feed: Feed = field(init=False)
    draft_feed: Feed | None = None
    own_decoding: OwnDecoding | None = None
    own_tokens: Iterator[list[int]] | None = None
    length: int = 0
    """The tokens that the model's layers hold."""
    draft_length: int = 0
    num_layers: int | None = None
    """The model's; a draft model's follow them in the cache."""
    reply: list[int] = field(default_factory=list)
    drawn: Drawn | None = None
    context: mx.array | None = None
    """All the tokens so far, for logits processors."""
    num_replied_before: int = 0
    """The tokens of the reply that a restart has moved into the prompt."""
    has_started: bool = False
    may_batch: bool = True
    is_in_step: bool = False
    """A step has begun and not ended, so the cache is not whole."""
    reserved_bytes: int = 0
    """Memory that it was admitted for and has yet to allocate."""
    counts_on: "weakref.ref[Conversation] | None" = None
    """The idle conversation that it was admitted to take over."""

    @property
    def prefill_end(self) -> int:
        """A reply's first step takes the prompt's last token; or all of a prompt that cannot be split."""
        if self.ahead:
            return self.ahead.length
        return 0 if self.feed.ids is None else len(self.prompt.ids) - (self.options is not None)

    @property
    def is_waiting(self) -> bool:
        return self.task is not None or bool(self.ahead and self.ahead.is_paused)

    @property
    def sampler(self) -> Sampler:
        assert self.options
        return self.options.sampler

    @property
    def cache(self) -> Cache:
        return self.life.conversation.cache

    @property
    def speculates(self) -> bool:
        """A rejected draft is taken back by cutting rows off. Windows and recurrent state would keep it."""
        return self.draft is not None and self.life.prefill.cuts_anywhere

    def ids(self) -> Tokens:
        """Returns the ids of the tokens that the cache holds."""
        return np.concatenate([self.prompt.ids, np.array(self.reply, np.int64)])[: self.length]

    def inputs(self, start: int, end: int) -> mx.array:
        """Returns the tokens of the prompt and of the reply between two positions, as the model takes them."""
        num_prompt = len(self.prompt.tokens)
        replied = self.reply[max(start - num_prompt, 0) : max(end - num_prompt, 0)]
        return mx.array(np.concatenate([self.prompt.tokens[start:end], replied]).astype(np.int32))
