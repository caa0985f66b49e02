"""What the server says of a request, whichever API it came by.

A reply is `Accepted`; any `Progress`; `Started`; its reasoning, text and calls; and `Finished`. A `RequestError` may
end it at any point.
"""

import enum
from typing import NamedTuple

from kvstore.wire.errors import KVStoreError
from kvstore_client.caching.held import HeldTokens


class Accepted(NamedTuple):
    """Says that the model is loaded and the prompt is valid."""

    prompt_tokens: int
    tokens: HeldTokens | None = None


class Progress(NamedTuple):
    """Says how far the prefill is."""

    done: int
    total: int


class Started(NamedTuple):
    """Says how much of the prompt was reused."""

    cached_tokens: int


class Logprob(NamedTuple):
    """Holds a token's log-probability, and the likeliest tokens at its place, in order."""

    id: int
    token: str
    logprob: float
    top: tuple["Logprob", ...] = ()


class Logprobs(NamedTuple):
    """Gives those of the tokens that the next events, if any, come from."""

    tokens: tuple[Logprob, ...]


class Reasoning(NamedTuple):
    """Gives a piece of the model's reasoning."""

    text: str


class Text(NamedTuple):
    """Gives a piece of the reply."""

    text: str


class CallStarted(NamedTuple):
    """Begins a tool call, and ends any before it. The API makes up its id."""

    name: str


class CallArguments(NamedTuple):
    """Gives a piece of the latest call's arguments. Together they are a JSON object, unless the reply was cut short."""

    text: str


class FinishReason(enum.Enum):
    """Says why a reply ended."""

    END = enum.auto()
    STOP_WORD = enum.auto()
    TOOL_CALLS = enum.auto()
    LENGTH = enum.auto()
    CONTEXT = enum.auto()


class Finished(NamedTuple):
    """Ends a reply."""

    reason: FinishReason
    completion_tokens: int
    reasoning_tokens: int = 0
    stop_word: str | None = None


Event = Accepted | Progress | Started | Logprobs | Reasoning | Text | CallStarted | CallArguments | Finished


class ErrorKind(enum.Enum):
    """Says whose fault an error is. Each API has its own status and wording for each."""

    INVALID = enum.auto()
    UNAUTHORIZED = enum.auto()
    FORBIDDEN = enum.auto()
    NOT_FOUND = enum.auto()
    TOO_LARGE = enum.auto()
    TOO_LONG = enum.auto()
    INTERNAL = enum.auto()
    UNAVAILABLE = enum.auto()


class RequestError(KVStoreError):
    """Fails one request. Its message goes to the client, and may quote the request, so it is never logged."""

    def __init__(self, kind: ErrorKind, message: str) -> None:
        super().__init__(message)
        self.kind = kind


class PromptTooLong(RequestError):
    """Refuses a prompt that is longer than the context, or than memory has room for. The message says which."""

    def __init__(self, num_tokens: int, most_tokens: int, message: str) -> None:
        super().__init__(ErrorKind.TOO_LONG, message)
        self.num_tokens, self.most_tokens = num_tokens, most_tokens
