"""What the HTTP side needs of the model's side."""

from collections.abc import AsyncGenerator
from typing import NamedTuple, Protocol

from kvstore_client.chat.events import Event
from kvstore_client.chat.request import ChatRequest


class ModelInfo(NamedTuple):
    """Names a model that a request can ask for."""

    name: str
    context_length: int | None
    root: str
    """The folder or repository that the name stands for."""


class Service(Protocol):
    """Runs requests, and raises RequestError for those that fail."""

    @property
    def is_stopping(self) -> bool: ...

    @property
    def loaded_model(self) -> str | None:
        """None while one is being loaded, or before the first request names one."""

    def models(self) -> list[ModelInfo]:
        """Returns the models that requests can name. It reads folders, so call it off the event loop."""

    async def count_tokens(self, request: ChatRequest) -> int:
        """Returns the length of a request's prompt, which may be more than the context holds."""

    def generate(self, request: ChatRequest) -> AsyncGenerator[list[Event], None]:
        """Yields a reply's events, as many at a time as are ready. Closing the generator cancels the request."""
