"""What the replies of all APIs share: gathering events into blocks of reasoning, text and calls."""

import abc
import enum
import json
import secrets
import time
from dataclasses import dataclass, field
from typing import Any

import pydantic_core

from kvstore_client.api.aliases import DEFAULT_MODEL
from kvstore_client.caching.held import HeldTokens
from kvstore_client.chat import events
from kvstore_client.chat.request import ChatRequest

Json = dict[str, Any]

quote = json.encoder.encode_basestring
"""Returns a text as JSON. With it a token's event is one f-string, at a tenth of the cost of encoding an object."""
to_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode

_LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks.


def new_id(prefix: str) -> str:
    """Returns an id that cannot be guessed."""
    return prefix + secrets.token_hex(12)


def named_event(data: Json) -> str:
    """Returns a server-sent event that is named after its data's type."""
    return f"event: {data['type']}\ndata: {to_json(data)}\n\n"


def logprob_json(logprob: events.Logprob) -> Json:
    """Returns a token's log-probability as OpenAI's APIs give it, with the token's id as on mlx-lm's server."""

    def entry(each: events.Logprob) -> Json:
        value = each.logprob if each.logprob > _LEAST_LOGPROB else _LEAST_LOGPROB
        return {"id": each.id, "token": each.token, "logprob": value, "bytes": list(each.token.encode())}

    return entry(logprob) | {"top_logprobs": [entry(each) for each in logprob.top]}


class BlockKind(enum.Enum):
    """Says what a block holds."""

    REASONING = enum.auto()
    TEXT = enum.auto()
    CALL = enum.auto()


@dataclass
class Block:
    """Holds one run of reasoning or text, or the arguments of one call."""

    kind: BlockKind
    index: int
    name: str = ""
    pieces: list[str] = field(default_factory=list)
    logprobs: list[events.Logprob] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    @property
    def arguments(self) -> Json:
        """A call's arguments, which are empty if it was cut short."""
        try:
            arguments = pydantic_core.from_json(self.text, allow_inf_nan=False)
        except ValueError:
            return {}
        return arguments if isinstance(arguments, dict) else {}


class Reply(abc.ABC):
    """Turns one request's events into an API's stream, or into its whole body.

    A subclass words them. Its `on_` methods are called only for a stream, and pass their events to `write`.
    """

    def __init__(self, request: ChatRequest) -> None:
        self.request, self.model, self.created = request, request.model or DEFAULT_MODEL, int(time.time())
        self.blocks: list[Block] = []
        self.open_block: Block | None = None
        self.logprobs: list[events.Logprob] = []
        self.prompt_tokens = self.cached_tokens = 0
        self.tokens: HeldTokens | None = None
        self.has_started = False
        self.finished: events.Finished | None = None
        self._has_begun = False
        self._unclaimed: list[events.Logprob] = []
        self._accepted_at = self._first_piece_at = time.monotonic()
        self._output: list[str] = []
        self.write = self._output.append

    def add(self, batch: list[events.Event]) -> str:
        """Takes in events, and returns what to stream for them."""
        for event in batch:
            match event:
                case events.Text():
                    self._extend(BlockKind.TEXT, event.text)
                case events.Reasoning():
                    self._extend(BlockKind.REASONING, event.text)
                case events.CallArguments():
                    self._extend(BlockKind.CALL, event.text)
                case events.Logprobs():
                    self.logprobs += event.tokens
                    self._unclaimed += event.tokens
                case events.CallStarted():
                    self._open(BlockKind.CALL, event.name)
                case events.Accepted():
                    self.tokens = event.tokens
                    self.prompt_tokens, self._accepted_at = event.prompt_tokens, time.monotonic()
                case events.Progress() if self.request.is_streamed:
                    self.on_progress(event)
                case events.Started():
                    self.has_started, self.cached_tokens = True, event.cached_tokens
                case events.Finished():
                    self._finish(event)
        return self._take_output()

    def keepalive(self) -> str:
        """Returns an event that adds nothing to the reply. Clients' idle timers ignore comments."""
        self._begin()
        self.on_idle()
        return self._take_output()

    def fail(self, error: events.RequestError) -> str:
        """Returns the events that end a stream with an error."""
        self._begin()
        self.on_error(error)
        return self._take_output()

    def streams_error(self, error: events.RequestError) -> bool:
        """Returns whether an error belongs in the stream even while it could still have an HTTP status."""
        return False

    def joined(self, kind: BlockKind) -> str:
        """Returns the text of all blocks of one kind."""
        return "".join(block.text for block in self.blocks if block.kind is kind)

    def take_logprobs(self) -> list[events.Logprob]:
        """Returns the log-probabilities that no piece has been given yet."""
        taken, self._unclaimed = self._unclaimed, []
        return taken

    def timings(self, finished: events.Finished) -> Json:
        """Returns the counts and speeds that clients of mlx-vlm's and llama.cpp's servers show."""
        timings: Json = {"cache_n": self.cached_tokens}
        phases = {
            "prompt": (self.prompt_tokens - self.cached_tokens, self._first_piece_at - self._accepted_at),
            "predicted": (finished.completion_tokens, time.monotonic() - self._first_piece_at),
        }
        for name, (count, seconds) in phases.items():
            timings[f"{name}_n"], timings[f"{name}_ms"] = count, seconds * 1000
            timings[f"{name}_per_token_ms"] = seconds * 1000 / count if count else 0.0
            timings[f"{name}_per_second"] = count / seconds if seconds else 0.0
        return timings

    def _take_output(self) -> str:
        output = "".join(self._output)
        self._output.clear()
        return output

    def _begin(self) -> None:
        if self.request.is_streamed and not self._has_begun:
            self._has_begun = True
            self.on_begin()

    def _open(self, kind: BlockKind, name: str = "") -> Block:
        self._close()
        self.open_block = block = Block(kind, len(self.blocks), name)
        self.blocks.append(block)
        if self.request.is_streamed:
            self.on_open(block)
        return block

    def _extend(self, kind: BlockKind, text: str) -> None:
        if not text:
            return
        block = self.open_block
        if block is None or block.kind is not kind:
            block = self._open(kind)
        logprobs = self.take_logprobs()
        block.pieces.append(text)
        block.logprobs += logprobs
        if self.request.is_streamed:
            self.on_piece(block, text, logprobs)

    def _close(self) -> None:
        if not self.blocks:
            self._first_piece_at = time.monotonic()
        self._begin()
        block, self.open_block = self.open_block, None
        if block and self.request.is_streamed:
            self.on_close(block)

    def _finish(self, finished: events.Finished) -> None:
        self.finished = finished
        self._close()
        if self.request.is_streamed:
            self.on_finish(finished)

    @abc.abstractmethod
    def body(self, finished: events.Finished) -> Json:
        """Returns the whole reply."""

    def on_progress(self, progress: events.Progress) -> None:  # noqa: B027
        """Writes how far the prefill is, if the API has a way to."""

    def on_begin(self) -> None:  # noqa: B027
        """Writes the events that open a stream, if the API has any."""

    def on_open(self, block: Block) -> None:  # noqa: B027
        """Writes the start of a block, if the API marks it."""

    @abc.abstractmethod
    def on_piece(self, block: Block, text: str, logprobs: list[events.Logprob]) -> None:
        """Writes a piece of the open block. It runs for every token."""

    def on_close(self, block: Block) -> None:  # noqa: B027
        """Writes the end of a block, if the API marks it."""

    @abc.abstractmethod
    def on_idle(self) -> None:
        """Writes an event that clients parse, and that changes nothing."""

    @abc.abstractmethod
    def on_finish(self, finished: events.Finished) -> None:
        """Writes the last events."""

    @abc.abstractmethod
    def on_error(self, error: events.RequestError) -> None:
        """Writes the error that ends the stream."""
