"""One conversation on each API, held through its SDK the way that an agent holds it: every reply is sent back whole."""

import json
from typing import NamedTuple

from servers import anthropic_api

MODEL = "default_model"


class Turn(NamedTuple):
    reasoning: str
    text: str
    calls: list[tuple[str, dict]]
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    finish: str


class _Conversation:
    """`options` go into every request. Tools are given as a name, a description and parameters."""

    def __init__(self, server, system, tools=(), stream=False):
        server.await_listening()
        self.server, self.system, self.stream, self.history, self.call_ids = server, system, stream, [], []
        self.options = {"model": MODEL} | ({"tools": [self.tool(each) for each in tools]} if tools else {})

    def say(self, text, role="user"):
        self.history.append({"role": role, "content": text})
        return self

    def answer_calls(self, text):
        self.history += [self.result(call_id, text) for call_id in self.call_ids]
        return self


class Chat(_Conversation):
    FINISHES = ("stop", "tool_calls", "length")

    def tool(self, function):
        return {"type": "function", "function": function}

    def result(self, call_id, text):
        return {"role": "tool", "tool_call_id": call_id, "content": text}

    def choice(self, mode, name=None):
        return {"type": "function", "function": {"name": name}} if name else mode

    def limit(self, count):
        return {"max_completion_tokens": count}

    def reply(self, **options):
        api, messages = self.server.api.chat.completions, [{"role": "system", "content": self.system}, *self.history]
        options = {"messages": messages, "reasoning_effort": "medium"} | self.options | options
        if self.stream:
            with api.stream(**options, stream_options={"include_usage": True}) as stream:
                completion = stream.until_done().current_completion_snapshot
        else:
            completion = api.create(**options)
        message, usage = completion.choices[0].message, completion.usage
        self.history.append(message.model_dump(exclude_none=True, warnings=False))
        self.call_ids = [call.id for call in message.tool_calls or ()]
        assert getattr(message, "reasoning", "") == getattr(message, "reasoning_content", "")
        return Turn(
            getattr(message, "reasoning", ""),
            message.content or "",
            [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or ()],
            usage.prompt_tokens,
            usage.prompt_tokens_details.cached_tokens,
            usage.completion_tokens,
            completion.choices[0].finish_reason,
        )


class Messages(_Conversation):
    FINISHES = ("end_turn", "tool_use", "max_tokens")

    def tool(self, function):
        return {
            "name": function["name"],
            "description": function["description"],
            "input_schema": function["parameters"],
        }

    def result(self, call_id, content):
        return {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call_id, "content": content}]}

    def choice(self, mode, name=None):
        return {"type": "tool", "name": name} if name else {"type": "any" if mode == "required" else mode}

    def limit(self, count):
        return {"max_tokens": count}

    def reply(self, **options):
        usual = {"system": self.system, "messages": self.history, "max_tokens": 500, "thinking": {"type": "adaptive"}}
        options = usual | self.options | options
        with anthropic_api(self.server) as api:
            if self.stream:
                with api.messages.stream(**options) as stream:
                    message = stream.get_final_message()
            else:
                message = api.messages.create(**options)
        blocks, usage = message.content, message.usage
        self.history.append({"role": "assistant", "content": blocks})
        self.call_ids = [block.id for block in blocks if block.type == "tool_use"]
        return Turn(
            "".join(block.thinking for block in blocks if block.type == "thinking" and block.signature),
            "".join(block.text for block in blocks if block.type == "text"),
            [(block.name, block.input) for block in blocks if block.type == "tool_use"],
            usage.input_tokens + usage.cache_read_input_tokens,
            usage.cache_read_input_tokens,
            usage.output_tokens,
            message.stop_reason,
        )


class Responses(_Conversation):
    FINISHES = ("completed", "completed", "incomplete")

    def tool(self, function):
        return {"type": "function", **function}

    def result(self, call_id, text):
        return {"type": "function_call_output", "call_id": call_id, "output": text}

    def choice(self, mode, name=None):
        return {"type": "function", "name": name} if name else mode

    def limit(self, count):
        return {"max_output_tokens": count}

    def reply(self, **options):
        usual = {"instructions": self.system, "input": self.history, "store": False, "reasoning": {"effort": "medium"}}
        api, options = self.server.api.responses, usual | self.limit(500) | self.options | options
        if self.stream:
            with api.stream(**options) as stream:
                *_, last = stream
            self.response = last.response
        else:
            self.response = api.create(**options)
        items, usage = self.response.output, self.response.usage
        self.history += [item.model_dump(exclude_none=True, warnings=False) for item in items]
        self.call_ids = [item.call_id for item in items if item.type.endswith("_call")]
        return Turn(
            "".join(part.text for item in items if item.type == "reasoning" for part in item.summary),
            self.response.output_text,
            [(item.name, json.loads(item.arguments)) for item in items if item.type == "function_call"],
            usage.input_tokens,
            usage.input_tokens_details.cached_tokens,
            usage.output_tokens,
            self.response.status,
        )


APIS = (Chat, Messages, Responses)
