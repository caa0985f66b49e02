"""A seeded mix of concurrent chats, with shared prefixes, edits, cancels, swaps and restarts.

Every reply must be what the stock server gives for that prompt alone and cold.
"""

import random
import string
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import pytest

import tiny
from servers import assert_same_answer

CHATS, ROUNDS, LAST_EDITS = 5, 7, 24
FLAGS = ("--prefill-step-size", 128, "--prompt-cache-size", 3)
# Each run swaps between two models, and most of its requests go to the first.
PAIRS = list(zip(tiny.CONFIGS, [*list(tiny.CONFIGS)[1:], "llama"], strict=True))


def words(rng, least, most):
    return "".join(rng.choices(string.ascii_letters + "  ", k=rng.randint(least, most)))


def cut_at(rng, messages, index):
    """The history up to some point in one message."""
    text = messages[index]["content"]
    return [*messages[:index], messages[index] | {"content": text[: rng.randint(0, len(text))]}]


@dataclass
class Ask:
    model: str
    messages: list
    max_tokens: int
    opener: bool
    hang_up_after: int | None

    def options(self):
        return {"model": self.model, "max_tokens": self.max_tokens, "chat_template_kwargs": {"opener": self.opener}}

    def cut_short(self, rng):
        return replace(self, messages=cut_at(rng, self.messages, -1), max_tokens=4, hang_up_after=None)

    def send(self, server):
        """The whole answer; or, if it hangs up, the text that it saw."""
        if self.hang_up_after is None:
            return server.answer(self.messages, **self.options())
        with server.create(self.messages, stream=True, **self.options() | {"max_tokens": 10**6}) as chunks:
            return "".join(next(chunks).choices[0].delta.content or "" for _ in range(self.hang_up_after))


class Chat:
    def __init__(self, rng, model, systems):
        self.model, self._rng, self._opener = model, rng, rng.random() < 0.5
        self.messages = [{"role": "system", "content": rng.choice(systems)}]

    def next_ask(self, others):
        rng, move = self._rng, self._rng.random()
        if move < 0.15:  # It takes over another chat's history.
            self.messages = list(rng.choice([chat for chat in others if chat.model == self.model]).messages)
        if move < 0.5 and len(self.messages) > 1:
            self.messages = cut_at(rng, self.messages, rng.randrange(1, len(self.messages)))
        if move < 0.9 or len(self.messages) == 1:
            self.messages.append({"role": "user", "content": words(rng, 1, rng.choice([10, 400, 400]))})
        elif self.messages[-1]["role"] == "assistant":  # It asks again.
            self.messages.pop()
        max_tokens = rng.randint(1, 40)
        hang_up_after = rng.randint(0, max_tokens) if rng.random() < 0.2 else None
        return Ask(self.model, list(self.messages), max_tokens, self._opener, hang_up_after)

    def hear(self, answer):
        self.messages.append({"role": "assistant", "content": answer if isinstance(answer, str) else answer.text})


@pytest.mark.parametrize(("family", "other"), PAIRS)
def test_every_reply_is_the_cold_one(daemon, launch, saved, family, other):
    rng = random.Random(family)
    systems = [words(rng, 20, 150) for _ in range(2)]
    models = [str(saved(family))] * (CHATS - 1) + [str(saved(other))]
    chats = [Chat(random.Random(rng.random()), model, systems) for model in models]
    stock = launch(models[0], *FLAGS, "--prompt-cache-size", 0, stock=True)
    ours = launch(models[0], *FLAGS, address=daemon.address)
    restart_at, results = rng.randrange(2, ROUNDS - 1), []
    with ThreadPoolExecutor(CHATS) as pool:
        for number in range(ROUNDS):
            if number == restart_at:
                ours.stop()
                daemon.restart()
                log, ours = ours.log, launch(models[0], *FLAGS, address=daemon.address)
            ours.await_listening()
            asking = chats if rng.random() < 0.4 else chats[:-1]
            asks = [chat.next_ask(chats) for chat in asking]
            answers = list(pool.map(Ask.send, asks, [ours] * len(asks)))
            for chat, answer in zip(asking, answers, strict=True):
                chat.hear(answer)
            results += zip(asks, answers, strict=True)
        # Wrong rows in the middle of a prompt show only when another prompt ends there.
        long_asks = [ask for ask, _ in results if ask.model == models[0] and len(ask.messages[-1]["content"]) > 100]
        asks = [ask.cut_short(rng) for ask in rng.choices(long_asks, k=LAST_EDITS)]
        results += zip(asks, pool.map(Ask.send, asks, [ours] * len(asks)), strict=True)

    for ask, answer in sorted(results, key=lambda result: result[0].model):
        cold = stock.answer(ask.messages, seed=0, **ask.options())  # A seed keeps it out of mlx-lm's batches.
        assert cold.cached_tokens == 0
        if isinstance(answer, str):
            assert cold.text.startswith(answer)
        else:
            assert_same_answer(answer, cold)
    whole = [answer for _, answer in results if not isinstance(answer, str)]
    assert sum(answer.cached_tokens for answer in whole) > sum(answer.prompt_tokens for answer in whole) / 4
    assert "Traceback" not in log + ours.log
