"""`serve --engine mlx-vlm` beside the stock mlx-vlm server with its own disk cache."""

import time
from contextlib import contextmanager

import psutil

import filler
import tiny
import vlm_filler
from chats import BUDGETS, FIRST, GROWTH, LAYOUTS, REPLY, peak_growth, text_of
from common import MIB, MODEL, Times, drop_page_cache, table
from harness import Daemon
from servers import VlmServer, assistant, user
from serving import token_times

TURNS, RESTARTS = 4, 3
# An idle daemon still writes a few bytes for each of the server's heartbeats, though not to a file.
IDLE_BYTES_PER_SECOND = 4096


class _Agent:
    def __init__(self, folder):
        self._model, self._messages = str(folder), [user(text_of(FIRST, 0))]

    def turn(self, server):
        """The seconds to its first token, and the tokens that were computed."""
        started, first, text = time.perf_counter(), None, ""
        for chunk in server.create(self._messages, REPLY, self._model, stream=True):
            if piece := chunk.choices and chunk.choices[0].delta.content:
                first, text = first or time.perf_counter(), text + piece
        self._messages += [assistant(text), user(text_of(GROWTH, len(self._messages)))]
        time.sleep(0.3)
        return first - started, chunk.usage.prompt_tokens - chunk.usage.prompt_tokens_details.cached_tokens


def _written(process):
    return psutil.Process(process.pid).io_counters().write_chars


def _measure(folder, daemon, is_stock):
    env = {"APC_ENABLED": "1", "APC_DISK_PATH": str(daemon.folder / "apc")} if is_stock else {}
    agent, peaks, written = _Agent(folder), [], []

    @contextmanager
    def running():
        with VlmServer(folder, "--trust-remote-code", address=daemon.address, env=env, stock=is_stock) as server:
            server.answer([user("Hi")], 1, str(folder))
            time.sleep(4)  # Someone types. The daemon reads ahead meanwhile.
            writer = server.process if is_stock else daemon.process
            before = _written(writer)
            with peak_growth(server.process.pid) as peak:
                yield server
            _settle(writer, daemon)
            written.append(_written(writer) - before)
            peaks.append(peak[0])
            server.process.terminate()
            server.process.wait()

    with running() as server:
        agent.turn(server)
        _settle(server.process if is_stock else daemon.process, daemon, flushes=False)
        later = [agent.turn(server) for _ in range(TURNS)]
    restarted = []
    for _ in range(RESTARTS):
        daemon.restart()
        drop_page_cache(daemon.folder)
        with running() as server:
            restarted.append(agent.turn(server))
    times = (Times(seconds for seconds, _ in turns) for turns in (restarted, later))
    return [*times, max(computed for _, computed in restarted)], max(peaks), sum(written)


def _settle(writer, daemon, flushes=True):
    """Waits until its writes have ended."""
    if flushes:
        daemon.flush()
    while True:
        before = _written(writer)
        time.sleep(1)
        if _written(writer) - before < IDLE_BYTES_PER_SECOND:
            return


def beside_stock():
    rows = []
    for name in ("plain", "window", "hybrid"):
        shape = LAYOUTS[name][0]
        kv_bytes = filler.ModelArgs(**shape).kv_bytes(FIRST + (TURNS + RESTARTS) * GROWTH)
        for who in ("mlx-vlm", "kvstore"):
            with Daemon(*BUDGETS) as daemon:
                folder = vlm_filler.save(daemon.folder / "model", tiny.characters(), **shape)
                cells, peak, written = _measure(folder, daemon, is_stock=who == "mlx-vlm")
            rows.append([name, who, *cells, f"{peak / kv_bytes:.2f}", f"{written / MIB:,.0f}"])
            print(*map(str, rows[-1]), flush=True)
    header = ["Layout", "Cache", "After a restart", "A later turn", "Tokens computed after a restart"]
    table("mlx-vlm's server: ms to the first token", [*header, "Peak over KV", "Written, MiB"], rows)


def decode():
    with Daemon() as daemon, VlmServer(MODEL, stock=True) as stock, VlmServer(MODEL, address=daemon.address) as ours:
        times = zip(("First token on a miss", "Each further token"), token_times([stock, ours], MODEL), strict=True)
        rows = [[name, *each, f"{each[1].median / each[0].median:.2f}"] for name, each in times]
    table("SmolLM2 on mlx-vlm, in ms", ["", "mlx_vlm.server", "kvstore-cli serve", "Ratio"], rows)
