"""Chats that add to their histories, edit them, take over each other's, and hang up."""

import string
from dataclasses import dataclass, replace

from servers import assert_same_answer


def words(rng, least, most):
    return "".join(rng.choices(string.ascii_letters + "  ", k=rng.randint(least, most)))


def cut_at(rng, messages, index):
    """The history up to some point in one message."""
    text = messages[index]["content"]
    if not isinstance(text, str):  # It has a picture.
        return messages[: index + 1]
    return [*messages[:index], messages[index] | {"content": text[: rng.randint(0, len(text))]}]


@dataclass
class Ask:
    model: str
    messages: list
    max_tokens: int
    opener: bool
    hang_up_after: int | None

    def options(self):
        template = {"opener": self.opener, "enable_thinking": self.opener}  # mlx-vlm passes on only the second.
        return {"model": self.model, "max_tokens": self.max_tokens, "chat_template_kwargs": template}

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


def assert_cold(ask, answer, stock, **options):
    cold = stock.answer(ask.messages, **ask.options() | options)
    assert cold.cached_tokens == 0
    if isinstance(answer, str):
        assert cold.text.startswith(answer)
    else:
        assert_same_answer(answer, cold)


def assert_reuse(results):
    whole = [answer for _, answer in results if not isinstance(answer, str)]
    assert sum(answer.cached_tokens for answer in whole) > sum(answer.prompt_tokens for answer in whole) / 4
