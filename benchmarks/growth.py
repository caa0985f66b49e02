"""An agent's later turn at 12,000 tokens and at 120,000, through each API, with a real template and tokenizer."""

import functools
import http.client
import itertools
import json
import tempfile
import time
from contextlib import closing
from pathlib import Path

from transformers import AutoTokenizer

import filler
import templates
import vlm_filler
from chats import BUDGETS, FIRST, LAYOUTS, REPLY, await_stored, flags_of
from common import WARM_POOL_BYTES, interleave, table, timed
from harness import TESTS, Daemon
from servers import Server

_RESULT_CHARS, _LATER_RESULT_CHARS, _ROUNDS_IN_A_TASK = 2400, 700, 8
_SYSTEM = "You are a careful engineer. Read before you write, and say what you ran. " * 100
_PATH = {"type": "string", "description": "The path of a file, from the root of the repository."}
_TOOLS = [
    {
        "name": f"tool_{number}",
        "description": "It works on one file, and returns its lines. " * 8,
        "parameters": {"type": "object", "properties": {"path": _PATH, "other": _PATH}, "required": ["path"]},
    }
    for number in range(16)
]


def _chat_completions(rounds):
    messages = [{"role": "system", "content": _SYSTEM}]
    for id_, task, reasoning, arguments, result in rounds:
        call = {"id": id_, "type": "function", "function": {"name": "tool_0", "arguments": json.dumps(arguments)}}
        messages += [{"role": "user", "content": task}] if task else []
        messages.append({"role": "assistant", "reasoning_content": reasoning, "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": id_, "content": result})
    tools = [{"type": "function", "function": tool} for tool in _TOOLS]
    return {"messages": messages, "tools": tools, "max_tokens": REPLY}


def _messages(rounds):
    messages = []
    for id_, task, reasoning, arguments, result in rounds:
        call = {"type": "tool_use", "id": id_, "name": "tool_0", "input": arguments}
        messages += [{"role": "user", "content": task}] if task else []
        messages.append({"role": "assistant", "content": [{"type": "thinking", "thinking": reasoning}, call]})
        messages.append({"role": "user", "content": [{"type": "tool_result", "tool_use_id": id_, "content": result}]})
    tools = [{"name": t["name"], "description": t["description"], "input_schema": t["parameters"]} for t in _TOOLS]
    return {"system": _SYSTEM, "messages": messages, "tools": tools, "max_tokens": REPLY}


def _responses(rounds):
    items = []
    for id_, task, reasoning, arguments, result in rounds:
        items += [{"role": "user", "content": task}] if task else []
        items.append({"type": "reasoning", "summary": [{"type": "summary_text", "text": reasoning}]})
        items.append({"type": "function_call", "call_id": id_, "name": "tool_0", "arguments": json.dumps(arguments)})
        items.append({"type": "function_call_output", "call_id": id_, "output": result})
    tools = [{"type": "function", **tool} for tool in _TOOLS]
    return {"instructions": _SYSTEM, "input": items, "tools": tools, "max_output_tokens": REPLY, "store": False}


APIS = {"chat/completions": _chat_completions, "messages": _messages, "responses": _responses}


@functools.cache
def _source():
    return "".join(path.read_text() for path in sorted((TESTS.parent / "client").rglob("*.py")))


class Agent:
    """Reads this project's source, a call at a time. Each API gives the same prompt, so they can take turns."""

    def __init__(self, server, length):
        self.server, self._name, self._rounds = server, f"Project {length}.", []
        while self._post("messages/count_tokens", _messages(self._grown(_RESULT_CHARS)))[1]["input_tokens"] < length:
            pass

    def _grown(self, num_chars):
        number = len(self._rounds)
        task = None if number % _ROUNDS_IN_A_TASK else f"{self._name} Do task {number}."
        result = _source()[number * _RESULT_CHARS :][:num_chars]
        self._rounds.append((f"call_{number}", task, "I should read on. " * 6, {"path": f"{number}.py"}, result))
        return self._rounds

    def _post(self, api, body):
        """Times the server alone: an SDK's own checks of a long history can take longer than the turn."""
        data = json.dumps(body | {"model": "default_model"}).encode()
        with closing(http.client.HTTPConnection("127.0.0.1", self.server.port)) as connection:

            def exchange():
                connection.request("POST", f"/v1/{api}", data, {"Content-Type": "application/json"})
                return connection.getresponse().read()

            seconds, answer = timed(exchange)
        assert b"_tokens" in answer, answer
        return seconds, json.loads(answer)

    def turn(self, api):
        seconds, _ = self._post(api, APIS[api](self._grown(_LATER_RESULT_CHARS)))
        time.sleep(0.3)  # The tool runs.
        return seconds


def save_model(folder, engine, shape):
    """At a quarter of the usual size, so that 120,000 tokens fit beside the daemon's copy."""
    size, ends = templates.save_tokenizer(folder, "qwen3.6")
    tokenizer, model = AutoTokenizer.from_pretrained(folder), folder / "model"
    if engine == "mlx-lm":
        filler.save(model, tokenizer, heads=2, vocabulary=size, pool_bytes=WARM_POOL_BYTES, **shape)
    else:
        vlm_filler.save(model, tokenizer, plain_layers=4, vocabulary=size, eos_token_id=ends[0])
    return model


def _later_turns(engine, shape, settings):
    with tempfile.TemporaryDirectory() as folder, Daemon(*BUDGETS) as daemon:
        model = save_model(Path(folder), engine, shape)
        with Server(model, "--engine", engine, *flags_of(settings), address=daemon.address) as server:
            server.await_listening()
            agents = [Agent(server, length) for length in (FIRST, 10 * FIRST)]
            for agent in agents:
                agent.turn("messages")
            await_stored(daemon)
            cases = itertools.product(APIS, agents)
            times = interleave({(api, agent): functools.partial(agent.turn, api) for api, agent in cases}, 5, 1)
    return {api: [times[api, agent] for agent in agents] for api in APIS}


def growth():
    rows = []
    for engine, layout in [*(("mlx-lm", layout) for layout in LAYOUTS), ("mlx-vlm", "plain")]:
        for api, (short, long) in _later_turns(engine, *LAYOUTS[layout]).items():
            rows.append([f"{layout}, {engine}", f"`{api}`", short, long, f"{long.median / short.median:.2f}"])
    table("An agent's later turn as the context grows, in ms", ["", "API", "12,000 tokens", "120,000", "Ratio"], rows)
