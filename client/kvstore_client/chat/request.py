"""One request, whichever API it came by. It is plain data, which the ranks of a distributed launch can pickle."""

import enum
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from kvstore_client.models.options import Media, SamplingOptions
from kvstore_client.transport.evictions import now


class ToolReference(NamedTuple):
    """Loads a deferred tool at this point of the conversation."""

    name: str


class MarkedText(str):
    """Is text up to which the client expects later prompts to be the same, as it says with `cache_control`."""

    __slots__ = ()


Part = str | Media | ToolReference


@dataclass(frozen=True)
class Tool:
    """Describes a function that the model may call."""

    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    """A JSON schema."""
    is_deferred: bool = False
    """The model is not told of it before a `ToolReference` names it."""
    is_strict: bool | None = None


@dataclass(frozen=True)
class ToolCall:
    """Holds a call that the model made earlier."""

    id: str
    name: str
    arguments: str
    """JSON, as the client sent it."""


@dataclass(frozen=True)
class Message:
    """Holds one message as the client sent it. An assistant's turn is one message, with all its calls."""

    role: str
    """One of system, developer, user, assistant and tool; or whatever else the template may know."""
    content: tuple[Part, ...] = ()
    reasoning: str | None = None
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str | None = None
    name: str | None = None
    is_transient: bool = False
    """The client will leave it out of the next request."""
    extra: dict[str, Any] = field(default_factory=dict)
    """Other keys of a chat completion's message, which a template may read."""


class ToolChoice(enum.Enum):
    """Says whether the reply may or must call a tool."""

    AUTO = enum.auto()
    NONE = enum.auto()
    REQUIRED = enum.auto()


@dataclass(frozen=True)
class Thinking:
    """Says how the model is to reason. None leaves it to the server's flags, and then to the template."""

    is_enabled: bool | None = None
    effort: str | None = None
    budget: int | None = None
    """The tokens after which the reasoning is ended."""
    start_token: str | None = None
    end_token: str | None = None


@dataclass(frozen=True)
class ChatRequest:
    """Asks for one reply. A field that is None takes the server's default."""

    model: str | None = None
    adapter: str | None = None
    draft_model: str | None = None
    """An empty name asks for none."""
    salt: str | None = None
    cache_write: bool = True
    """If not, it may hit, and leaves nothing in any cache."""
    begun_at: int = field(default_factory=now, compare=False)
    """An eviction after this stamp keeps the request from being stored."""
    user_agent: str = ""

    messages: tuple[Message, ...] = ()
    prompt: str | tuple[int, ...] | None = None
    """A completion's text or tokens, in place of messages. Its reply is not parsed."""
    continues_last_message: bool = False
    """The reply goes on from the last message, which is the assistant's."""
    tools: tuple[Tool, ...] = ()
    template_arguments: dict[str, Any] = field(default_factory=dict)
    role_mapping: dict[str, str] | None = None
    """mlx-lm's, for a model without a template."""
    thinking: Thinking = Thinking()
    media_options: dict[str, Any] = field(default_factory=dict)
    """For mlx-vlm's processor: min_pixels, max_pixels, resize_shape and the like."""

    tool_choice: ToolChoice = ToolChoice.AUTO
    allowed_tools: tuple[str, ...] | None = None
    """The tools that may be called, if not all. With REQUIRED, one name forces that tool."""
    parallel_tool_calls: bool = True
    tool_parser: str | None = None
    """The name of the parser for the model's calls, in place of the one that its template suggests."""
    response_schema: dict[str, Any] | Literal["json_object"] | None = None

    sampling: SamplingOptions = field(default_factory=SamplingOptions)
    max_tokens: int | None = None
    """Negative for as many as the context has room for."""
    stop: tuple[str, ...] = ()
    top_logprobs: int | None = None
    """None for no log-probabilities, and 0 for those of the chosen tokens alone."""
    num_draft_tokens: int | None = None
    is_streamed: bool = False
