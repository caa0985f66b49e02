"""Takes one agent through the day on one server, and writes the figures as JSON. It runs in a network namespace."""

import json
import sys
import tempfile
import time
from pathlib import Path

from agents import codex_session, script
from agents.contenders import Contender
from agents.desk import WINDOW, Desk

SMALL_CONTEXT = 36_000
_SECONDS_AFTER_A_START = 3


def _sentences(exchanges):
    """Returns how many sentences of the long answer have been streamed."""
    return exchanges[-1].response.count(b"entries") if exchanges else 0


def _has_summary(exchanges):
    return bool(exchanges) and script.SUMMARY_MARK.encode() in exchanges[-1].body


def _is_possible(step, driver):
    needs = {"delegate": driver.delegate(()), "plan": driver.plan_mode, "load": driver.load_tool}
    return needs.get(step.kind, ()) is not None


def _prepare(desk, step):
    if step.kind in ("restart", "next day"):
        desk.contender.stop()
        desk.contender.start()
        time.sleep(_SECONDS_AFTER_A_START)
    if step.kind == "next day":
        desk.variables["TZ"] = "Etc/GMT-12"  # 24 hours ahead of the first zone.
    if step.kind == "folder":
        desk.open_project("warehouse")


def _talk_to_codex(desk, *turns, **options):
    return desk.run(codex_session.ARGUMENTS, talk=lambda codex: codex_session.Session(codex).say(*turns), **options)


def _take(desk, step):
    """Returns a step's exchanges with the server. Raises AssertionError if it did not go as the script says."""
    driver, exchanges, window = desk.driver, [], WINDOW
    arguments = driver.arguments(step.message, resumes=not step.is_new)
    if step.kind == "cancel":
        _, output, exchanges = desk.run(arguments, cancels_when=lambda exchanges: _sentences(exchanges) >= 10)
        assert 10 <= _sentences(exchanges) < script.LONG_ANSWER.count("entries"), f"not cancelled: {output[-500:]}"
        return exchanges
    if step.kind == "plan":
        arguments += driver.plan_mode
    if step.kind == "compact" and driver.compact_command:
        exchanges = desk.run(driver.arguments(driver.compact_command, resumes=True))[2]
    elif step.kind == "compact":
        window = driver.full_window
    if desk.agent == "codex" and step.kind in ("plan", "default"):
        thread = json.loads(desk.relay.exchanges[-1].body)["prompt_cache_key"]
        code, output, more = _talk_to_codex(desk, [step.message], thread, step.kind)
    else:
        code, output, more = desk.run(arguments, window)
    assert code == 0 and script.answer_to(step.message) in output, output[-2000:]
    assert len(more) > len(step.reads) + (6 if step.kind == "delegate" else 0), output[-2000:]
    assert step.kind != "compact" or _has_summary(more), "the agent did not compact"
    return exchanges + more


def live(desk, steps, pause):
    """Returns the figures of each step. A failure ends the day, since later steps would not be comparable."""
    figures = {}
    for step in filter(lambda step: _is_possible(step, desk.driver), steps):
        _prepare(desk, step)
        try:
            exchanges = _take(desk, step)
        except AssertionError as error:
            return {"steps": figures, "failure": f"{step.name}: {error}"}
        tokens, seconds = desk.waits(exchanges)
        desk.pause(pause)
        figures[step.name] = {"tokens": tokens, "seconds": seconds, "computed_so_far": desk.tokens_computed()}
    return {"steps": figures}


def overflow(desk):
    """Returns what an agent does when the server's context, which it believes to be larger, runs out."""
    task, follow_up, last = (step.message for step in script.OVERFLOW)
    if desk.agent == "codex":
        _, output, _ = _talk_to_codex(desk, [task, follow_up, "/compact", last], through_launch=False)
        if "contextWindowExceeded" not in output:
            return {"failure": f"Codex did not recognize the error: {output[-2000:]}"}
    else:
        for message in (task, follow_up, last):
            _, output, _ = desk.run(desk.driver.arguments(message, resumes=message != task), through_launch=False)
    exchanges = desk.relay.exchanges
    if not any(each.has_overflowed for each in exchanges):
        return {"failure": f"the context did not overflow: {output[-2000:]}"}
    if not (_has_summary(exchanges) and script.answer_to(last) in output):
        return {"failure": f"the agent did not compact: {output[-2000:]}"}
    first = next(each for each in exchanges if _has_summary([each]))
    moments = {last: "only when told to", follow_up: "with the next message", "": "at once, and goes on"}
    return {"compacts": next(moment for message, moment in moments.items() if message.encode() in first.body)}


def main(agent, server, kind, speed, pause, release_env, folder):
    folder, flags = Path(folder), ["--max-context", SMALL_CONTEXT] if kind == "overflow" else []
    with (
        tempfile.TemporaryDirectory(prefix="day") as root,
        Contender(server, Path(root), release_env, flags) as running,
    ):
        desk = Desk(Path(root), agent, running, speed)
        desk.open_project("shop")
        running.start()
        try:
            steps = script.DAY if kind == "whole" else (script.FIRST_TASK, *script.BASIC_DAY)
            result = overflow(desk) if kind == "overflow" else live(desk, steps, pause)
        finally:
            desk.keep_records(folder)
    (folder / "result.json").write_text(json.dumps(result, indent=1))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
