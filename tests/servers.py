"""OpenAI-compatible servers, ours and the stock one, for tests and benchmarks."""

import functools
import json
import signal
import socket
import ssl
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import anthropic
import httpx2
import openai
import pytest

import forking
import stock_answers
from harness import BIN, free_port, until


def system(text):
    return {"role": "system", "content": text}


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def ring_of_two(folder):
    """The environments of two ranks on loopback."""
    (folder / "hosts.json").write_text(json.dumps([[f"127.0.0.1:{free_port()}"] for _ in range(2)]))
    return [{"MLX_HOSTFILE": str(folder / "hosts.json"), "MLX_RANK": str(rank)} for rank in range(2)]


def _http_client(**options):
    """It speaks plain HTTP on loopback, and so loads no certificates."""
    return httpx2.Client(trust_env=False, timeout=200, verify=ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), **options)


class Answer(NamedTuple):
    text: str
    tokens: list[int]
    logprobs: list[float]
    prompt_tokens: int
    cached_tokens: int

    @classmethod
    def of(cls, response):
        choice, usage = response["choices"][0], response["usage"]
        return cls(
            text=choice.get("text") or choice.get("message", {}).get("content") or "",
            tokens=[item.get("id", item.get("token")) for item in choice["logprobs"]["content"]],
            logprobs=[item["logprob"] for item in choice["logprobs"]["content"]],
            prompt_tokens=usage["prompt_tokens"],
            cached_tokens=usage["prompt_tokens_details"]["cached_tokens"],
        )


def assert_same_answer(ours, cold, tolerance=1e-3):
    """Other prefill steps, or a batch, move the last bits of a float32."""
    assert ours.tokens == cold.tokens
    assert ours.logprobs == pytest.approx(cold.logprobs, abs=tolerance)


class Server:
    """Runs our server, or with `stock` the engine's own.

    Given `answers`, a stock mlx-lm server's `complete` and `answer` return what is recorded there, if anything is.
    It is then started only for a request that needs it.
    """

    PROGRAM, OURS, STOCK = (BIN / "kvstore-cli",), ("serve",), (BIN / "mlx_lm.server",)
    IMPORTS = forking.MLX_LM
    _has_listened = False

    def __init__(self, model, *flags, address=None, env=None, stock=False, answers=None):
        self._model, self._flags, self._is_stock = model, flags, stock
        self._answers = answers if stock and self.STOCK == Server.STOCK and not env else None
        self.port, self._log = free_port(), tempfile.NamedTemporaryFile("w+")  # noqa: SIM115
        ours = [*self.PROGRAM, *(["--address", address] if address else []), *self.OURS]
        command = [*(self.STOCK if stock else ours), "--model", model, "--port", self.port, *flags]
        self._start = functools.partial(forking.start, command, self.IMPORTS, self._log, env)
        self.process = None if self._answers else self._start()
        self._sent = threading.Semaphore(0)
        self.api = openai.OpenAI(
            base_url=f"http://127.0.0.1:{self.port}/v1",
            api_key="none",
            max_retries=0,
            http_client=_http_client(event_hooks={"request": [self._follow]}),
        )

    def _follow(self, request):
        request.extensions["trace"] = lambda event, _: event.endswith("request_body.complete") and self._sent.release()

    def at_once(self, ask, questions):
        """Returns `ask`'s answer to each question. The server is paused until all of the requests have been sent."""
        self.await_listening()
        self._sent = threading.Semaphore(0)
        with ThreadPoolExecutor(len(questions)) as pool:
            self.process.send_signal(signal.SIGSTOP)
            try:
                answers = pool.map(ask, questions)
                assert all(self._sent.acquire(timeout=60) for _ in questions)
            finally:
                self.process.send_signal(signal.SIGCONT)
            return list(answers)

    def _listens(self):
        assert self.process.poll() is None, self.log
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def await_listening(self):
        self.process = self.process or self._start()
        self._has_listened = self._has_listened or until(self._listens, 120)

    @property
    def log(self):
        with open(self._log.name) as log:
            return log.read()

    def create(self, messages, max_tokens=8, model="default_model", stream=False, **extra):
        self.await_listening()
        streaming = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
        return self.api.chat.completions.create(
            model=model, messages=messages, max_tokens=max_tokens, temperature=0, extra_body=extra, **streaming
        )

    def chat(self, messages, stream=False, **options):
        """The reply, the prompt's length, and how much of it was cached."""
        answer = self.create(messages, stream=stream, **options)
        if stream:
            *chunks, answer = answer
            text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        else:
            text = answer.choices[0].message.content or ""
        return text, answer.usage.prompt_tokens, answer.usage.prompt_tokens_details.cached_tokens

    def complete(self, text, max_tokens=8, model="default_model", **extra):
        body = {"prompt": text, "model": model, "max_tokens": max_tokens} | extra
        return self._answer("completions", body)

    def answer(self, messages, max_tokens=8, model="default_model", **extra):
        return self._answer(
            "chat/completions", {"messages": messages, "model": model, "max_tokens": max_tokens} | extra
        )

    def _answer(self, endpoint, body):
        body = {"logprobs": True, "temperature": 0} | body
        key = self._answers and stock_answers.key_of(self._model, self._flags, endpoint, body)

        def ask():
            self.await_listening()
            return Answer.of(self.api.post(endpoint, cast_to=object, body=body))

        return Answer(*self._answers.get(key, ask)) if key else ask()

    def stop(self):
        self.process.terminate()
        assert self.process.wait(60) == 0, self.log

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.process:
            self.process.kill()
            self.process.wait()
        self.api.close()
        self._log.close()


class VlmServer(Server):
    OURS, STOCK = ("serve", "--engine", "mlx-vlm"), (BIN / "mlx_vlm.server", "--host", "127.0.0.1")
    IMPORTS = forking.MLX_VLM
    _is_loaded = False

    def await_listening(self):
        """The stock one listens at once, and refuses requests until its model is loaded."""
        super().await_listening()
        if self._is_stock and not self._is_loaded:
            until(lambda: self.api.get(f"http://127.0.0.1:{self.port}/health", cast_to=object)["loaded_model"], 120)
            until(lambda: "model ready" in self.log.lower() or "--log-level" in self.process.args)
            self._is_loaded = True


def anthropic_api(server):
    server.await_listening()
    return anthropic.Anthropic(
        base_url=f"http://127.0.0.1:{server.port}", api_key="none", max_retries=0, http_client=_http_client()
    )
