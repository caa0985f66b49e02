"""`kvstore-cli serve` beside the last release and the stock server, taking turns in one run."""

import functools
import itertools
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np

import tiny
from chats import BUDGETS, LAYOUTS, TURNS, Chat, flags_of, peak_growth, saved_model, text_of, warmed
from common import GIB, MODEL, OUTPUT, Times, drop_page_cache, interleave, table, timed
from harness import TESTS, Daemon
from servers import Server, user
from serving import eight_chats, token_times

RELEASE = "b0e0f55"
HEADER = ["mlx_lm.server", "The release", "Now", "Now over the release"]


@functools.cache
def release_env():
    """The environment in which our commands run the release's code."""
    if sys.platform == "linux" and not hasattr(os, "memfd_create"):
        # It would run without its store, and lose every comparison.
        sys.exit("the release needs os.memfd_create, which conda's Python lacks: delete .venv, and run make again")
    folder = OUTPUT / RELEASE
    if not folder.exists():
        archive = subprocess.run(["git", "archive", RELEASE], cwd=TESTS.parent, capture_output=True, check=True)
        folder.mkdir()
        subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    path = os.pathsep.join(str(folder / part) for part in ("", "daemon", "client"))
    return {"PYTHONPATH": path, "PYTHONSAFEPATH": "1"}  # Or `python -m` would look in this folder first.


@contextmanager
def _ours(env, model, *flags):
    with Daemon(*BUDGETS, env=env) as daemon, Server(model, *flags, address=daemon.address, env=env) as server:
        yield warmed(server), daemon


@contextmanager
def _servers(model, *flags):
    """The stock server, the release and this code; and the daemons of the last two."""
    with ExitStack() as stack:
        stock = warmed(stack.enter_context(Server(model, *flags, stock=True)))
        ours = [stack.enter_context(_ours(env, model, *flags)) for env in (release_env(), None)]
        yield [stock, *(server for server, _ in ours)], [daemon for _, daemon in ours]


def _row(name, times):
    *_, release, now = times
    return [name, *times, f"{now.median / release.median:.2f}"]


def short_chats():
    numbers = itertools.count(100)
    with _servers(MODEL) as (servers, _):
        first, per_token = token_times(servers)
        eight = interleave({each: functools.partial(eight_chats, each, 24, numbers) for each in servers}, 3, 1)
    rows = [_row("First token on a miss", first), _row("Each further token", per_token)]
    rows.append(_row("Eight chats at once", list(eight.values())))
    table("SmolLM2 beside the release, in ms", ["", *HEADER], rows)


def tiny_chats():
    numbers, rows = itertools.count(100), []
    for family in ("llama", "gemma3_text", "qwen3_next"):
        with tempfile.TemporaryDirectory() as folder, _servers(tiny.save(family, Path(folder, family))) as (servers, _):
            eight = interleave({each: functools.partial(eight_chats, each, 200, numbers) for each in servers}, 21, 2)
        rows.append(_row(f"tiny {family}", list(eight.values())))
    table("Eight chats at once beside the release, in ms", ["", *HEADER], rows)


def _long_chats(folder, settings, opener):
    """Each server's later turns, its peak memory, and the conversation's length."""
    with _servers(folder, *flags_of(settings)) as (servers, daemons), ExitStack() as stack:
        chats, peaks = {server: Chat(opener=opener) for server in servers}, []
        with peak_growth(servers[0].process.pid) as peak:  # Alone, since it would crowd the others out of memory.
            stock = chats.pop(servers[0]).later_turns(servers[0], daemons[0])
        servers[0].process.kill()
        for (server, chat), daemon in zip(chats.items(), daemons, strict=True):
            peaks.append(stack.enter_context(peak_growth(server.process.pid)))
            chat.first_turn(server, daemon)
        ours = interleave({server: functools.partial(chat.turn, server) for server, chat in chats.items()}, TURNS, 0)
    return [stock, *ours.values()], [each[0] for each in (peak, *peaks)], chat.num_tokens


def long_chats():
    time_rows, memory_rows = [], []
    for (name, (shape, settings)), opener in itertools.product(LAYOUTS.items(), (False, True)):
        with saved_model(**shape) as (folder, args):
            times, peaks, length = _long_chats(folder, settings, opener)
        case, kv = f"{name}, reply {'dropped' if opener else 'kept'}", args.kv_bytes(length, settings.get("kv_bits"))
        time_rows.append(_row(case, times))
        memory_rows.append([case, *(f"{each / kv:.2f}" for each in peaks), f"{peaks[2] / peaks[1]:.2f}"])
    table("A later turn of a 12,000-token chat beside the release, in ms", ["", *HEADER], time_rows)
    table("The server's peak memory over that chat's KV", ["", *HEADER], memory_rows)


def _pause_beside_a_restore(server, daemon, text):
    """The seconds that the restoring request took, and a stream's longest pause meanwhile."""
    daemon.restart()
    drop_page_cache(daemon.folder)
    with server.create([user("Talk.")], max_tokens=10**6, stream=True) as chunks, ThreadPoolExecutor(1) as pool:
        for _ in range(200):
            next(chunks)
        arrivals, restoring = [time.perf_counter()], pool.submit(timed, lambda: server.complete(text, 1))
        while not restoring.done():
            next(chunks)
            arrivals.append(time.perf_counter())
    seconds, answer = restoring.result()
    assert answer.cached_tokens == len(text) - 1
    return seconds, max(np.diff(arrivals))


def pauses():
    rows = []
    with saved_model() as (folder, args):
        text = text_of(GIB // args.kv_bytes(1), 0)
        for name, env in (("The release", release_env()), ("Now", None)):
            with _ours(env, folder, *flags_of({"prompt_cache_size": 0})) as (server, daemon):
                server.complete(text, 1)
                time.sleep(2)
                runs = [_pause_beside_a_restore(server, daemon, text) for _ in range(5)]
            restore, pause = map(Times, zip(*runs, strict=True))
            rows.append([name, restore, pause, f"{pause.median / restore.median:.3f}"])
    header = ["", "That request", "The longest pause", "Ratio"]
    table("A stream while 1 GiB is restored from the SSD for another request, in ms", header, rows)
