"""Chats that add to their histories, edit them, take over each other's, and hang up."""

import itertools
import string
from dataclasses import dataclass, replace
from typing import NamedTuple

from servers import assert_same_answer

PICTURE = "\uffff"


def words(rng, least, most):
    return "".join(rng.choices(string.ascii_letters + "__", k=rng.randint(least, most)))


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
            # A slow server sends keepalives too. Were they counted, the chat would go on otherwise each time.
            texts = (chunk.choices[0].delta.content for chunk in iter(lambda: next(chunks), None))
            return "".join(itertools.islice((text for text in texts if text is not None), self.hang_up_after))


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


def rendered(ask):
    """The prompt, whose characters are its tokens; with a picture, its part before that and a mark."""
    text = ""
    for message in ask.messages:
        if not isinstance(message["content"], str):
            return text + PICTURE
        text += f"[{message['role']}]{message['content']}\n"
    return text + "[assistant]" + "(..." * ask.opener


class Earlier(NamedTuple):
    prompt: str
    reply: str
    rounds_ago: int


def any_length(prompt, earlier):
    """What a plain cache serves."""
    pairs = zip(prompt[:-1], (earlier.prompt + earlier.reply).partition(PICTURE)[0], strict=False)
    return len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))


def checkpoints(prompt, earlier):
    """What windows and recurrent state serve: up to the opener, and the reply's end. Older ones may be thinned."""
    if PICTURE in earlier.prompt or earlier.rounds_ago > 1:
        return 0
    lengths = [len(earlier.prompt) - 4, len(earlier.prompt + earlier.reply) if earlier.reply else 0]
    return max((length for length in lengths if length <= any_length(prompt, earlier)), default=0)


def assert_reuse(rounds, servable, rendered=rendered):
    """Nearly all must have been reused that earlier rounds had left. `servable` gives the rule for each model."""
    left, could, did = [], 0, 0
    for number, results in enumerate(rounds):
        for ask, answer in results:
            if not isinstance(answer, str):
                prompt = rendered(ask)
                assert PICTURE in prompt or len(prompt) == answer.prompt_tokens
                earlier = [
                    Earlier(rendered(a), reply, number - then) for a, reply, then in left if a.model == ask.model
                ]
                most = max((servable[ask.model](prompt, each) for each in earlier), default=0)
                could, did = could + most, did + min(most, answer.cached_tokens)
        # One that hung up before its first token may not have been computed.
        for ask, answer in (result for result in results if result[0].hang_up_after != 0):
            left.append((ask, "" if isinstance(answer, str) else answer.text, number))
    assert could > 2000 and did >= 0.95 * could, (did, could)
