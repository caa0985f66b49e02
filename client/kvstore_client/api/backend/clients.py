"""What the server learns of its clients, so as to predict their next prompts."""

import dataclasses
from collections import OrderedDict
from dataclasses import dataclass

from kvstore_client.chat.request import ChatRequest, Message

_MOST_CLIENTS = 256
_MOST_UNUSED = 4
"""Every conversation ends in a prediction that nobody uses, and several may be open at once."""


def gist(message: Message) -> int:
    """Returns a hash of what stays the same about a message whenever a client sends it."""
    text = "".join(part for part in message.content if isinstance(part, str)).strip()
    return hash((message.role, text, *(call.name for call in message.tool_calls)))


def client_of(request: ChatRequest) -> int:
    """Returns a name for a request's client. An agent, its sub-agents and its side requests differ in their tools."""
    return hash((request.salt, request.user_agent, *(tool.name for tool in request.tools if not tool.is_deferred)))


@dataclass
class Habits:
    """Says what one client does after one kind of reply: a final answer, a tool call, or one that it cancels."""

    returns_reasoning: bool | None = None
    """None until a reply with reasoning has come back."""
    num_unused: int = 0
    """The predictions since the last that came true."""

    @property
    def rests(self) -> bool:
        """Whether its predictions are only watched, and not computed."""
        return self.num_unused >= _MOST_UNUSED

    def as_returned(self, request: ChatRequest, reply: Message) -> tuple[ChatRequest, Message]:
        """Returns a conversation and its reply as this client is expected to send them back."""
        returns_reasoning = self.returns_reasoning
        if returns_reasoning is None:  # Agents return it, and most chat programs do not.
            replies = [message for message in request.messages if message.role == "assistant"]
            returns_reasoning = any(each.reasoning for each in replies) if replies else bool(request.tools)
        if returns_reasoning:
            return request, reply
        *messages, reply = (dataclasses.replace(each, reasoning=None) for each in (*request.messages, reply))
        return dataclasses.replace(request, messages=tuple(messages)), reply


class Clients:
    """Keeps the habits of the latest clients."""

    def __init__(self) -> None:
        self._habits: OrderedDict[tuple[int, bool | None], Habits] = OrderedDict()

    def habits(self, client: int, reply: Message | None) -> Habits:
        """Returns a client's habits after such a reply, or after a cancel."""
        key = client, bool(reply.tool_calls) if reply else None
        self._habits.setdefault(key, Habits())
        self._habits.move_to_end(key)
        if len(self._habits) > _MOST_CLIENTS:
            self._habits.popitem(last=False)
        return self._habits[key]
