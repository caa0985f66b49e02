"""Words a reply of the Messages API."""

from kvstore_client.api.errors import anthropic_error
from kvstore_client.api.messages import signatures
from kvstore_client.api.reply import Block, BlockKind, Json, Reply, named_event, new_id, quote
from kvstore_client.chat.events import Finished, FinishReason, Logprob, RequestError
from kvstore_client.chat.request import ChatRequest

_STOP_REASONS = {
    FinishReason.END: "end_turn",
    FinishReason.STOP_WORD: "stop_sequence",
    FinishReason.TOOL_CALLS: "tool_use",
    FinishReason.LENGTH: "max_tokens",
    FinishReason.CONTEXT: "model_context_window_exceeded",
}
_DELTAS = {
    BlockKind.REASONING: '"thinking_delta","thinking"',
    BlockKind.TEXT: '"text_delta","text"',
    BlockKind.CALL: '"input_json_delta","partial_json"',
}


def _stop(finished: Finished | None) -> Json:
    if finished is None:
        return {"stop_reason": None, "stop_sequence": None}
    return {"stop_reason": _STOP_REASONS[finished.reason], "stop_sequence": finished.stop_word}


class MessagesReply(Reply):
    """Words a message, whole or as a stream of its blocks."""

    def __init__(self, request: ChatRequest, hides_reasoning: bool = False) -> None:
        super().__init__(request)
        self._hides_reasoning = hides_reasoning

    def _usage(self, output_tokens: int) -> Json:
        # Until the prompt has been looked up, its tokens cannot be divided. The last event corrects the zeros.
        return {
            "input_tokens": self.prompt_tokens - self.cached_tokens if self.has_started else 0,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": self.cached_tokens,
            "output_tokens": output_tokens,
        }

    def _message(self, content: list[Json], finished: Finished | None) -> Json:
        head = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": self.model, "content": content}
        return head | _stop(finished) | {"usage": self._usage(finished.completion_tokens if finished else 0)}

    def _signature(self, block: Block) -> str:
        return signatures.hide(block.text) if self._hides_reasoning else signatures.PLAIN

    def _block_json(self, block: Block) -> Json:
        if block.kind is BlockKind.TEXT:
            return {"type": "text", "text": block.text}
        if block.kind is BlockKind.CALL:
            return {"type": "tool_use", "id": new_id("toolu_"), "name": block.name, "input": block.arguments}
        shown, signature = "" if self._hides_reasoning else block.text, self._signature(block) if block.pieces else ""
        return {"type": "thinking", "thinking": shown, "signature": signature}

    def body(self, finished: Finished) -> Json:
        return self._message([self._block_json(block) for block in self.blocks], finished)

    def _event(self, name: str, /, **fields: object) -> None:
        self.write(named_event({"type": name, **fields}))

    def _delta(self, block: Block, text: str) -> None:
        self.write(
            'event: content_block_delta\ndata: {"type":"content_block_delta",'
            f'"index":{block.index},"delta":{{"type":{_DELTAS[block.kind]}:{quote(text)}}}}}\n\n'
        )

    def on_begin(self) -> None:
        self._event("message_start", message=self._message([], None))

    def on_open(self, block: Block) -> None:
        self._event("content_block_start", index=block.index, content_block=self._block_json(block))

    def on_piece(self, block: Block, text: str, logprobs: list[Logprob]) -> None:
        if not (self._hides_reasoning and block.kind is BlockKind.REASONING):
            self._delta(block, text)

    def on_close(self, block: Block) -> None:
        if block.kind is BlockKind.REASONING:
            delta = {"type": "signature_delta", "signature": self._signature(block)}
            self._event("content_block_delta", index=block.index, delta=delta)
        self._event("content_block_stop", index=block.index)

    def on_idle(self) -> None:
        """Writes an empty delta. Anthropic's SDKs drop a `ping` before their callers' timers see it."""
        if self.open_block:
            self._delta(self.open_block, "")
        else:
            self._event("message_delta", delta=_stop(None), usage={"output_tokens": 0})

    def on_finish(self, finished: Finished) -> None:
        self._event("message_delta", delta=_stop(finished), usage=self._usage(finished.completion_tokens))
        self._event("message_stop")

    def on_error(self, error: RequestError) -> None:
        self.write(named_event(anthropic_error(error)))
