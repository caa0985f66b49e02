"""OpenAI's completions API: /v1/completions."""

import dataclasses
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, StrictBool

from kvstore_client.api.bodies import Many
from kvstore_client.api.chunks import ChunkedReply, StreamOptions
from kvstore_client.api.errors import invalid
from kvstore_client.api.fields import CommonFields, Count, TopLogprobs, common_request, wanted_logprobs
from kvstore_client.api.reply import Block, BlockKind, Json, logprob_json, quote
from kvstore_client.chat.events import Logprob
from kvstore_client.chat.request import ChatRequest


def _only_prompt(prompt: Any) -> Any:
    """The API takes a list of prompts, and some clients wrap even one."""
    if not (isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)):
        return prompt
    if len(prompt) > 1:
        raise ValueError("send one prompt in each request")
    return prompt[0]


class CompletionBody(CommonFields):
    """Holds a request for a completion."""

    prompt: Annotated[str | Many[Count], BeforeValidator(_only_prompt)]
    logprobs: StrictBool | TopLogprobs = False
    """OpenAI's number of likeliest tokens, or mlx-lm's switch."""
    top_logprobs: TopLogprobs = 0
    best_of: int = 1
    stream_options: StreamOptions = Field(default_factory=StreamOptions)


def to_chat_request(body: CompletionBody, tenant: str | None) -> ChatRequest:
    """Translates a request for a completion."""
    body.check_unsupported(ignored=("echo", "suffix"))
    if body.best_of != 1:
        raise invalid("best_of must be 1")
    top = body.top_logprobs if isinstance(body.logprobs, bool) else body.logprobs
    return dataclasses.replace(
        common_request(body, tenant),
        prompt=body.prompt if isinstance(body.prompt, str) else tuple(body.prompt),
        top_logprobs=wanted_logprobs(body.logprobs is not False, top),
    )


class CompletionReply(ChunkedReply):
    """Words a completion."""

    ID_PREFIX, OBJECT, CHUNK_OBJECT, NO_CONTENT = "cmpl-", "text_completion", "text_completion", '"text":""'
    _offset = 0

    def content(self) -> Json:
        return {"text": self.joined(BlockKind.TEXT)}

    def logprobs_json(self, logprobs: list[Logprob]) -> Json:
        """Returns OpenAI's four lists, and the `content` that mlx-lm's clients read."""
        entries, offsets = [logprob_json(each) for each in logprobs], []
        for each in logprobs:
            offsets.append(self._offset)
            self._offset += len(each.token)
        return {
            "tokens": [entry["token"] for entry in entries],
            "token_logprobs": [entry["logprob"] for entry in entries],
            "top_logprobs": [{top["token"]: top["logprob"] for top in entry["top_logprobs"]} for entry in entries],
            "text_offset": offsets,
            "content": entries,
        }

    def on_piece(self, block: Block, text: str, logprobs: list[Logprob]) -> None:
        self.write_chunk(f'"text":{quote(text)}', logprobs)
