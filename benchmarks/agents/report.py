"""The benchmark's tables, and its chart."""

from agents.contenders import NAMES, OURS
from agents.drivers import DRIVERS
from agents.runs import MAC_TOKENS_PER_SECOND, MAIN_AGENTS, TIMED, Run, runs_of, timed_run
from agents.script import BASIC_DAY, DAY, FIRST_TASK, FURTHER_STEPS
from chart import paired_bars
from common import OUTPUT, table

TITLES = {"claude": "Claude Code", "codex": "Codex", "opencode": "OpenCode", "pi": "pi"}
_CHARTED = (OURS, "mlx-vlm")


def _total(runs, steps, figure):
    """Returns the sum over these runs and steps, or None unless each run got past them all."""
    total = 0
    for result in (run.result() for run in runs):
        done = result.get("steps", {})
        if not done or ("failure" in result and steps[-1].name not in done):
            return None
        total += sum(done[step.name][figure] for step in steps if step.name in done)
    return total if any(step.name in run.result()["steps"] for run in runs for step in steps) else None


def _text(number):
    return "-" if number is None else f"{number:,.0f}"


def _by_step():
    def cell(agent, step):
        ours, theirs = (_total([Run(agent, server)], [step], "tokens") for server in (OURS, "mlx-vlm"))
        return "-" if ours is None else f"{_text(ours)} ({_text(theirs)})"

    rows = [[step.name, *(cell(agent, step) for agent in DRIVERS)] for step in DAY]
    table("Prompt tokens waited for, with mlx-vlm's in brackets", ["Step", *TITLES.values()], rows)


def _totals():
    figures = {
        "Waited for in the first task": ([FIRST_TASK], "tokens"),
        "Waited for in the six steps after it": (BASIC_DAY, "tokens"),
        "Waited for in the further steps": (FURTHER_STEPS, "tokens"),
        "Computed in all, in the first seven steps": (BASIC_DAY[-1:], "computed_so_far"),
        "Computed in all, in the whole day": (DAY[-1:], "computed_so_far"),
    }
    for title, agents in (("Claude Code, Codex and OpenCode together", MAIN_AGENTS), ("pi", ["pi"])):
        rows = []
        for name, (steps, figure) in figures.items():
            ours, *others = (_total([Run(agent, server) for agent in agents], steps, figure) for server in NAMES)
            beside = [f"{_text(each)} ({ours / each:.2f})" if ours and each else _text(each) for each in others]
            rows.append([name, _text(ours), *beside])
        table(f"Prompt tokens of {title}, with ours over theirs in brackets", ["", *NAMES], rows)


def _seconds():
    groups = [(step.name, [step]) for step in (FIRST_TASK, *BASIC_DAY)] + [("All after the first task", BASIC_DAY)]
    rows = []
    for name, steps in groups:
        totals = [_total([timed_run(agent, *case) for agent in MAIN_AGENTS], steps, "seconds") for case in TIMED]
        rows.append([name, *("-" if each is None else f"{each / len(MAIN_AGENTS):.1f}" for each in totals)])
    header = ["Step", *(f"{server}, pauses of {pause} s" for server, pause in TIMED)]
    table(f"Seconds waited at {MAC_TOKENS_PER_SECOND} tokens a second, the mean of the three agents", header, rows)


def _chart():
    rows = [
        [step.name, *(_total([Run(agent, server) for agent in MAIN_AGENTS], [step], "tokens") for server in _CHARTED)]
        for step in (FIRST_TASK, *BASIC_DAY)
    ]
    if not any(None in row for row in rows):
        means = [[name, *(total / len(MAIN_AGENTS) for total in totals)] for name, *totals in rows]
        title = "Prompt tokens that a coding agent waits for, through one day. Fewer is better."
        paired_bars(OUTPUT / "agents.svg", title, (OURS, "mlx-vlm's own cache"), means)


def print_tables():
    _chart()
    _by_step()
    _totals()
    _seconds()
    rows = [[TITLES[run.agent], run.result().get("compacts", "-")] for run in runs_of("overflow")]
    table("On the error for a prompt that is too long", ["Agent", "Compacts"], rows)
