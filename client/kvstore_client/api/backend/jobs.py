"""The jobs of work ahead, and what each has done."""

import logging

from kvstore_client.api.backend.clients import client_of, gist
from kvstore_client.caching.held import HeldTokens
from kvstore_client.caching.planning import Prompt
from kvstore_client.caching.resuming import Reuse
from kvstore_client.chat import events
from kvstore_client.chat.predicting import Prediction, reply_message
from kvstore_client.chat.request import ChatRequest, Message
from kvstore_client.runtime.sampling import Token
from kvstore_client.tokens import Tokens
from kvstore_client.transport.evictions import now

log = logging.getLogger("kvstore_client")


class Job:
    """Hears what becomes of a job's sequences. One that a request cuts short is followed by another."""

    def __init__(self, salt: str | None) -> None:
        self.salt, self.is_pending, self.begun_at = salt, True, now()
        self.computed: list[range] = []
        """The positions that it has computed, and no request has used."""

    def on_start(self, reuse: Reuse) -> None:
        self.computed.append(range(reuse.length, reuse.length))

    def on_progress(self, done: int) -> None:
        self.computed[-1] = range(self.computed[-1].start, done)

    def on_token(self, token: Token) -> bool:
        raise AssertionError("work ahead has no reply")

    def on_end(self, error: Exception | None) -> None:
        self.is_pending = False
        if error:
            log.info("gave up work ahead: %s", type(error).__name__)  # Its message may quote the prompt.
        elif num_tokens := sum(map(len, self.computed)):
            log.info("computed %s tokens of the next prompt ahead", f"{num_tokens:,}")

    def use(self, length: int) -> int:
        """Returns how many of the first `length` tokens it has computed. None is counted twice."""
        num_tokens = sum(map(len, self.computed))
        self.computed = [range(max(each.start, length), each.stop) for each in self.computed]
        return num_tokens - sum(map(len, self.computed))


class Restore(Job):
    """Makes the latest stored conversation live."""

    def on_start(self, reuse: Reuse) -> None:
        if reuse.length:
            log.info("made the latest conversation live: %s tokens", f"{reuse.length:,}")


class Turn(Job):
    """Holds a request and its reply until their conversation goes on."""

    def __init__(self, salt: str | None, held: HeldTokens, begun_at: int) -> None:
        super().__init__(salt)
        self.ids, self._held, self.begun_at = held.prompt, held, begun_at
        self.client, self._heard = 0, list[events.Event]()
        self._last_two, self._gists = slice(0), list[int]()
        # These two may hold images, so they go when the job ends.
        self.request: ChatRequest | None = None
        self.prediction: Prediction | None = None
        self.predicted_ids: Tokens | None = None

    @classmethod
    def of_request(cls, request: ChatRequest, heard: list[events.Event], held: HeldTokens) -> "Turn":
        """Returns the turn of a request that has begun. `heard` is to get the reply's events."""
        turn = cls(request.salt, held, request.begun_at)
        turn.request, turn.client, turn._heard = request, client_of(request), heard
        history = [message for message in request.messages if not message.is_transient]
        turn._last_two = slice(max(len(history) - 2, 0), len(history))
        turn._gists = list(map(gist, history[turn._last_two]))
        return turn

    @classmethod
    def of_earlier_server(cls, restore: Job, held: HeldTokens, predicted: Tokens) -> "Turn":
        """Returns the turn whose prediction a server has left at its stop. Its messages are not known."""
        turn = cls(restore.salt, held, restore.begun_at)
        turn.prediction = Prediction(Prompt(predicted, predicted, len(predicted)), len(predicted))
        turn.predicted_ids = predicted
        return turn

    @property
    def is_evicted(self) -> bool:
        return self._held.scope.is_evicted(self._held.ids, self.begun_at)

    @property
    def is_due(self) -> bool:
        """Whether there is work on it. A prompt that was given up before its reply began is not wanted."""
        return self.is_pending and bool(self.prediction or self._heard)

    @property
    def reply(self) -> Message | None:
        """None while it is being written, and if the client hung up."""
        has_finished = self._heard and isinstance(self._heard[-1], events.Finished)
        return reply_message(self._heard) if has_finished else None

    def on_end(self, error: Exception | None) -> None:
        super().on_end(error)
        self.request = self.prediction = None

    def is_followed_by(self, request: ChatRequest) -> bool:
        """Returns whether a request has this turn's last messages in their places: it goes on, or asks again."""
        return bool(self._gists) and list(map(gist, request.messages[self._last_two])) == self._gists

    def reply_in(self, request: ChatRequest) -> Message | None:
        """Returns the message that stands in the reply's place, in a request that follows this turn."""
        return next(iter(request.messages[self._last_two.stop :]), None)
