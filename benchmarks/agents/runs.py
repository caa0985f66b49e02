"""Which days make up the benchmark, and where their results are kept."""

import json
from typing import NamedTuple

from agents.contenders import NAMES, OURS
from agents.drivers import DRIVERS
from common import OUTPUT

PARTS = ("tokens", "overflow", "seconds")
MAIN_AGENTS = ("claude", "codex", "opencode")
MAC_TOKENS_PER_SECOND = 300
# A cache that does nothing while it is idle gains nothing from a longer pause.
TIMED = ((OURS, 30), (OURS, 5), ("mlx-vlm", 5))


class Run(NamedTuple):
    agent: str
    server: str
    kind: str = "whole"
    """The whole day, its basic steps, or the overflow."""
    speed: int = 0
    """Of the prefill, in tokens a second; 0 for no limit."""
    pause: int | None = None
    """Seconds between steps; None to wait until the model is idle."""

    @property
    def folder(self):
        return OUTPUT / "agents" / "-".join(str(each) for each in self if each)

    def result(self):
        file = self.folder / "result.json"
        return json.loads(file.read_text()) if file.exists() else {}


def timed_run(agent, server, pause):
    return Run(agent, server, "basic", MAC_TOKENS_PER_SECOND, pause)


def runs_of(part):
    if part == "tokens":
        return [Run(agent, server) for server in NAMES for agent in DRIVERS]
    if part == "overflow":
        return [Run(agent, OURS, "overflow") for agent in DRIVERS]
    return [timed_run(agent, *case) for case in TIMED for agent in MAIN_AGENTS]
