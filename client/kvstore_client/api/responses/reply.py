"""Words a reply of the Responses API."""

import itertools
from collections.abc import Callable

from kvstore_client.api.errors import openai_error
from kvstore_client.api.reply import Block, BlockKind, Json, Reply, logprob_json, named_event, new_id, quote, to_json
from kvstore_client.api.responses.request import ResponsesBody, Translation
from kvstore_client.api.responses.store import item_id
from kvstore_client.api.responses.tools import call_fields
from kvstore_client.caching.held import HeldTokens
from kvstore_client.chat.events import ErrorKind, Finished, FinishReason, Logprob, RequestError

_CUT_SHORT = (FinishReason.LENGTH, FinishReason.CONTEXT)
_ECHOED = {
    *("instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "previous_response_id", "store"),
    *("temperature", "top_p", "truncation"),
}
# By an item's type: the stem of the events that stream its content, and the field in which the last of them has it all.
_CONTENT_EVENTS = {
    "reasoning": ("response.reasoning_summary_text", "text"),
    "message": ("response.output_text", "text"),
    "function_call": ("response.function_call_arguments", "arguments"),
    "custom_tool_call": ("response.custom_tool_call_input", "input"),
}
# For items that have parts: the stem of the parts' events, the item's list of them, and the field of a part's index.
_PARTS = {
    "reasoning": ("response.reasoning_summary_part", "summary", "summary_index"),
    "message": ("response.content_part", "content", "content_index"),
}
# Codex gives up at once on invalid_prompt, and tries again after a code that it does not know.
_FAILURE_CODES = {
    ErrorKind.TOO_LONG: "context_length_exceeded",
    ErrorKind.INTERNAL: "server_error",
    ErrorKind.UNAVAILABLE: "server_error",
}


def _echo(body: ResponsesBody) -> Json:
    """Returns the request's settings, which every response repeats."""
    given = body.model_dump(include={"tools", "tool_choice", "text", "reasoning"}, exclude_unset=True, by_alias=True)
    choice = given.get("tool_choice", {"type": "auto"})
    given["tool_choice"] = choice["type"] if choice.get("type") in ("auto", "none", "required") else choice
    return {"tools": []} | body.model_dump(include=_ECHOED) | given


class ResponsesReply(Reply):
    """Words a response, whole or as a stream of its items.

    Reasoning goes out whole as its item's summary, which is the form that Codex shows and sends back.
    """

    def __init__(
        self, body: ResponsesBody, translation: Translation, keep: Callable[[Json, HeldTokens | None], None] | None
    ) -> None:
        """`keep` is given the finished response before the client is."""
        super().__init__(translation.request)
        self._id, self._tools, self._keep, self._echo = new_id("resp_"), translation.tools, keep, _echo(body)
        self._numbers = itertools.count()
        self._delta_start: str | None = None

    def _item(self, block: Block) -> Json:
        is_cut = block is self.blocks[-1] and self.finished and self.finished.reason in _CUT_SHORT
        status = "in_progress" if block is self.open_block else "incomplete" if is_cut else "completed"
        if block.kind is BlockKind.REASONING:
            prefix, fields = "rs", {"type": "reasoning", "summary": [{"type": "summary_text", "text": block.text}]}
        elif block.kind is BlockKind.TEXT:
            logprobs = [logprob_json(each) for each in block.logprobs]
            part = {"type": "output_text", "text": block.text, "annotations": [], "logprobs": logprobs}
            prefix, fields = "msg", {"type": "message", "role": "assistant", "content": [part]}
        else:
            call_id = {"call_id": item_id("call", self._id, block.index)}
            prefix, fields = "fc", call_fields(block, self._tools.get(block.name)) | call_id
        return {"id": item_id(prefix, self._id, block.index), **fields, "status": status}

    def _response(self, status: str) -> Json:
        return {
            "id": self._id,
            "object": "response",
            "created_at": self.created,
            "model": self.model,
            "status": status,
            "error": None,
            "incomplete_details": None,
            "output": [self._item(block) for block in self.blocks if block is not self.open_block],
            "usage": None,
        } | self._echo

    def body(self, finished: Finished) -> Json:
        is_cut = finished.reason in _CUT_SHORT
        response = self._response("incomplete" if is_cut else "completed") | {
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output_text": self.joined(BlockKind.TEXT),
            "usage": {
                "input_tokens": self.prompt_tokens,
                "input_tokens_details": {"cached_tokens": self.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": finished.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": finished.reasoning_tokens},
                "total_tokens": self.prompt_tokens + finished.completion_tokens,
            },
            "timings": self.timings(finished),
        }
        if self._keep:
            self._keep(response, self.tokens)
        return response

    def streams_error(self, error: RequestError) -> bool:
        """Codex compacts only if it finds the overflow in a stream."""
        return self.request.is_streamed and error.kind is ErrorKind.TOO_LONG

    def _event(self, name: str, /, **fields: object) -> None:
        self.write(named_event({"type": name, **fields, "sequence_number": next(self._numbers)}))

    def _place(self, block: Block, item: Json) -> Json:
        part_index = {_PARTS[item["type"]][2]: 0} if item["type"] in _PARTS else {}
        return {"item_id": item["id"], "output_index": block.index} | part_index

    def on_begin(self) -> None:
        self._event("response.created", response=self._response("in_progress"))
        self.on_idle()

    def on_open(self, block: Block) -> None:
        item = self._item(block)
        place = self._place(block, item)
        if item["type"] in _PARTS:
            stem, parts, _ = _PARTS[item["type"]]
            self._event("response.output_item.added", output_index=block.index, item=item | {parts: []})
            self._event(f"{stem}.added", **place, part=item[parts][0])
        else:
            self._event("response.output_item.added", output_index=block.index, item=item)
        self._delta_start = None
        if item["type"] in ("reasoning", "message", "function_call"):  # Other calls must be parsed, so they come whole.
            name = f"{_CONTENT_EVENTS[item['type']][0]}.delta"
            self._delta_start = f"event: {name}\ndata: {to_json({'type': name} | place)[:-1]}"

    def on_piece(self, block: Block, text: str, logprobs: list[Logprob]) -> None:
        if not self._delta_start:
            return
        listed = ""
        if block.kind is BlockKind.TEXT:
            listed = f',"logprobs":{to_json([logprob_json(each) for each in logprobs]) if logprobs else "[]"}'
        self.write(f'{self._delta_start},"delta":{quote(text)}{listed},"sequence_number":{next(self._numbers)}}}\n\n')

    def on_close(self, block: Block) -> None:
        item = self._item(block)
        place, parts = self._place(block, item), _PARTS.get(item["type"])
        if item["type"] in _CONTENT_EVENTS:
            stem, field = _CONTENT_EVENTS[item["type"]]
            content = item[parts[1]][0] if parts else item
            if not self._delta_start:
                self._event(f"{stem}.delta", **place, delta=content[field])
            whole = {key: content[key] for key in (field, "logprobs", "name") if key in content}
            self._event(f"{stem}.done", **place, **whole)
            if parts:
                self._event(f"{parts[0]}.done", **place, part=content)
        self._event("response.output_item.done", output_index=block.index, item=item)

    def on_idle(self) -> None:
        self._event("response.in_progress", response=self._response("in_progress"))

    def on_finish(self, finished: Finished) -> None:
        response = self.body(finished)
        self._event(f"response.{response['status']}", response=response)

    def on_error(self, error: RequestError) -> None:
        message = openai_error(error)["error"]["message"]
        failure = {"code": _FAILURE_CODES.get(error.kind, "invalid_prompt"), "message": message}
        self._event("response.failed", response=self._response("failed") | {"error": failure})
