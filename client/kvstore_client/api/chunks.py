"""What the replies of OpenAI's two completion APIs share: one choice, its usage, and a stream of chunks."""

import abc
import importlib.metadata

from kvstore_client.api.bodies import Fields
from kvstore_client.api.errors import openai_error
from kvstore_client.api.reply import Json, Reply, new_id, to_json
from kvstore_client.chat.events import Finished, FinishReason, Logprob, Progress, RequestError
from kvstore_client.chat.request import ChatRequest

_FINGERPRINT = f"kvstore-{importlib.metadata.version('mlx-kvstore')}"
_FINISH_REASONS = {
    FinishReason.END: "stop",
    FinishReason.STOP_WORD: "stop",
    FinishReason.TOOL_CALLS: "tool_calls",
    FinishReason.LENGTH: "length",
    FinishReason.CONTEXT: "length",
}


class StreamOptions(Fields):
    """Says whether a stream ends with a chunk of usage."""

    include_usage: bool = False


class ChunkedReply(Reply):
    """Words a completion or a chat completion, but for the content of its choice."""

    ID_PREFIX: str
    OBJECT: str
    CHUNK_OBJECT: str
    NO_CONTENT: str
    """The JSON member of a chunk's choice that adds nothing."""

    def __init__(self, request: ChatRequest, options: StreamOptions) -> None:
        super().__init__(request)
        self._includes_usage = options.include_usage
        self._head = {
            "id": new_id(self.ID_PREFIX),
            "object": self.CHUNK_OBJECT if request.is_streamed else self.OBJECT,
            "created": self.created,
            "model": self.model,
            "system_fingerprint": _FINGERPRINT,
        }
        self._chunk_start = f'data: {to_json(self._head)[:-1]},"choices":[{{"index":0,'

    @abc.abstractmethod
    def content(self) -> Json:
        """Returns the members of the choice that hold the whole reply."""

    @abc.abstractmethod
    def logprobs_json(self, logprobs: list[Logprob]) -> Json:
        """Returns a choice's `logprobs` for the next tokens."""

    def write_chunk(self, content: str, logprobs: list[Logprob] | None = None, finish_reason: str = "null") -> None:
        """Writes a chunk. `content` and `finish_reason` are JSON already."""
        listed = to_json(self.logprobs_json(logprobs)) if logprobs else "null"
        self.write(f'{self._chunk_start}{content},"logprobs":{listed},"finish_reason":{finish_reason}}}]}}\n\n')

    def _totals(self, finished: Finished) -> Json:
        usage = {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": finished.completion_tokens,
            "total_tokens": self.prompt_tokens + finished.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": finished.reasoning_tokens},
        }
        return {"usage": usage, "timings": self.timings(finished)}

    def body(self, finished: Finished) -> Json:
        logprobs = None if self.request.top_logprobs is None else self.logprobs_json(self.logprobs)
        choice = {"index": 0, **self.content(), "logprobs": logprobs, "finish_reason": _FINISH_REASONS[finished.reason]}
        return self._head | {"choices": [choice]} | self._totals(finished)

    def on_progress(self, progress: Progress) -> None:
        self.write(f": keepalive {progress.done}/{progress.total}\n\n")

    def on_idle(self) -> None:
        self.write_chunk(self.NO_CONTENT)

    def on_finish(self, finished: Finished) -> None:
        self.write_chunk(self.NO_CONTENT, self.take_logprobs(), to_json(_FINISH_REASONS[finished.reason]))
        if self._includes_usage:
            self.write(f"data: {to_json(self._head | {'choices': []} | self._totals(finished))}\n\n")
        self.write("data: [DONE]\n\n")

    def on_error(self, error: RequestError) -> None:
        self.write(f"data: {to_json(openai_error(error))}\n\n")
