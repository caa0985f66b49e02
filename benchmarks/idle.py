"""What work ahead costs a request that does not match, and what it buys the first turn after a restart."""

import itertools
import random
import tempfile
import time
from pathlib import Path

import tiny
from chats import BUDGETS, FIRST, LAYOUTS, await_stored, flags_of, saved_model, text_of, warmed
from common import MODEL, Times, drop_page_cache, table, timed
from growth import Agent, save_model
from harness import Daemon
from servers import Server, user

_TOKENS_PER_SECOND = 2000  # Without arithmetic, a job would be over before the first request.
_ROUNDS, _RESTARTS, _SECONDS_AFTER_THE_START = 12, 3, 4
# It lays the last message out otherwise than the history, so all of that message is computed again.
_TEMPLATE = tiny.TEMPLATE.replace("[{{ m.role }}]", "[{{ m.role }}{{ '!' * loop.last }}]")


def _delays(model, text, longest_pause, *flags):
    """A short request's seconds at random moments of one long job of work ahead; and its seconds with none."""
    rng, numbers = random.Random(0), itertools.count()
    with (
        Daemon(*BUDGETS) as daemon,
        daemon.client() as client,
        Server(model, "--chat-template", _TEMPLATE, *flags, address=daemon.address) as server,
    ):

        def ask():
            return timed(lambda: server.complete(f"{next(numbers)} is", 1))[0]

        warmed(server)
        alone, beside = Times(), Times()
        for _ in range(_ROUNDS):
            time.sleep(0.4)
            alone.append(ask())
        server.chat([user(text)], max_tokens=1)
        for _ in range(_ROUNDS):
            before = client.link.stats().tokens_ahead
            deadline = time.monotonic() + 5
            while client.link.stats().tokens_ahead == before and time.monotonic() < deadline:
                time.sleep(0.01)
            if time.monotonic() >= deadline:  # The job is done.
                break
            time.sleep(rng.uniform(0, longest_pause))
            beside.append(ask())
    return alone, beside


def interruptions():
    cases = {"SmolLM2": _delays(MODEL, "Tell a long story. " * 60, 0.6, *flags_of({}))}
    for name in ("plain", "window", "hybrid"):
        with saved_model(**LAYOUTS[name][0], tokens_per_second=_TOKENS_PER_SECOND) as (folder, _):
            cases[name] = _delays(folder, text_of(FIRST, 0), 0.2, *flags_of({}))
    rows = [
        [name, alone, beside or "-", len(beside), f"{(max(beside, default=0) - alone.median) * 1e3:.0f}"]
        for name, (alone, beside) in cases.items()
    ]
    header = ["Model", "Alone", "During work ahead", "Requests", "Longest delay"]
    table("A request that does not match, in ms", header, rows)


def _first_and_later_turns(model, flags):
    first, later, agent = Times(), Times(), None
    with Daemon(*BUDGETS) as daemon:
        for _ in range(_RESTARTS + 1):
            with Server(model, *flags, address=daemon.address) as server:
                server.await_listening()
                if agent is None:
                    agent = Agent(server, FIRST)
                    agent.turn("messages")
                    await_stored(daemon)
                else:
                    time.sleep(_SECONDS_AFTER_THE_START)
                    agent.server = server
                    first.append(agent.turn("messages"))
                    later += [agent.turn("messages") for _ in range(3)]
                server.stop()
            daemon.restart()
            drop_page_cache(daemon.folder)
    return first, later


def restarts():
    rows = []
    for name in ("plain", "window", "hybrid"):
        with tempfile.TemporaryDirectory() as folder:
            model = save_model(Path(folder), "mlx-lm", LAYOUTS[name][0])
            (without, _), (first, later) = (
                _first_and_later_turns(model, [*flags_of({}), *more]) for more in (["--no-work-ahead"], [])
            )
        rows.append([name, without, first, later, f"{first.median / later.median:.2f}"])
    header = ["Layout", "First turn, without work ahead", "First turn", "A later turn", "Ratio"]
    table("An agent's turns at 12,000 tokens after the server and the daemon restart, in ms", header, rows)
