"""`kvstore-cli serve` beside the stock server."""

import itertools
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import tiny
from common import (
    Times,
    table,
    timed,
)
from harness import Daemon
from servers import Server, user


def token_times(servers, model="default_model"):
    """Each server's times to the first token on a miss, and for each further token."""
    first, per_token = ({server: Times() for server in servers} for _ in range(2))
    for number in range(12):
        system = f"{number} is today's number. " + "Count on from it, in words, for as long as you can. " * 4
        messages = [{"role": "system", "content": system}, {"role": "user", "content": "Write a long story."}]
        for server in servers[:: (-1) ** number]:
            started = time.perf_counter()
            chunks = server.create(messages, max_tokens=24, model=model, stream=True)
            arrivals = [time.perf_counter() for chunk in chunks if chunk.choices and chunk.choices[0].delta.content]
            if number:
                first[server].append(arrivals[0] - started)
                per_token[server].append((arrivals[-1] - arrivals[0]) / (len(arrivals) - 1))
            time.sleep(0.3)
    return list(first.values()), list(per_token.values())


def _arrivals(server, text, max_tokens):
    chunks = server.create([user(text)], max_tokens=max_tokens, stream=True, logit_bias={"2": -100})  # It never ends.
    return [time.perf_counter() for chunk in chunks if chunk.choices and chunk.choices[0].delta.content]


def eight_chats(server, max_tokens, numbers):
    texts = [f"{next(numbers)} is my number. " + "Tell a long story. " * (1 + index % 3) for index in range(8)]
    with ThreadPoolExecutor(8) as pool:
        seconds, _ = timed(lambda: list(pool.map(lambda text: _arrivals(server, text, max_tokens), texts)))
    return seconds


def _wait_beside_a_prefill(server, numbers):
    """The longest gap in a stream while a prompt of four steps comes in; and that prompt's longest step, alone."""

    def long_prompt():
        return [user(f"{next(numbers)} " + "Tell a long story. " * 430)]

    server.await_listening()
    body = {"messages": long_prompt(), "max_tokens": 1, "stream": True}
    with server.api.chat.completions.with_streaming_response.create(model="default_model", **body) as response:
        steps = [time.perf_counter() for line in response.iter_lines() if line.startswith(": keepalive")]
    with ThreadPoolExecutor(1) as pool:
        stream = pool.submit(_arrivals, server, "Talk.", 1500)
        time.sleep(0.1)
        server.chat(long_prompt(), max_tokens=1)
    return max(np.diff(stream.result())), max(np.diff(steps))


def beside_a_prefill():
    waits, numbers = [], itertools.count(100)
    for family in ("llama", "gemma3_text", "qwen3_next"):
        with tempfile.TemporaryDirectory() as folder:
            model = tiny.save(family, Path(folder, family))
            with Daemon() as daemon, Server(model, stock=True) as stock, Server(model, address=daemon.address) as ours:
                cells = [_wait_beside_a_prefill(each, numbers) for each in (stock, ours)]
        waits.append([f"tiny {family}", *(f"{gap * 1e3:,.0f} of {step * 1e3:,.0f}" for gap, step in cells)])
    header = ["Model", "mlx_lm.server", "kvstore-cli serve"]
    table("A stream's longest wait beside a long prompt, of that prompt's longest step, in ms", header, waits)
