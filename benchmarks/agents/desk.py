"""One user's agent, projects and server; and what each of their messages waits for."""

import json
import os
import random
import shutil
import signal
import subprocess
import time
from pathlib import Path

import scripted
from agents import script
from agents.contenders import MODEL_FOLDER, OURS
from agents.drivers import DRIVERS, PACKAGES
from agents.relay import Relay
from harness import BIN, until
from kvstore_client.launch.agents import AGENTS, Endpoint

WINDOW = 262_144
NUM_FILES = 60
_QUIET_SECONDS = 3
_STEP_SECONDS = 900
_WORDS = "order price stock total count batch route limit owner entry index queue label range score state".split()  # noqa: SIM905


def _module(number):
    """Returns about 850 tokens of source code."""
    choose = random.Random(number).sample
    names = (choose(_WORDS, 4) for _ in range(24))
    return "".join(
        f"def {a}_of_{b}({c}, {d}):\n    return sum({d}[each].{a} for each in {c} if each.{b} > 0)\n\n"
        for a, b, c, d in names
    )


def _covered(spans):
    """Returns the seconds that lie in any of these spans."""
    total = reached = 0
    for start, end in sorted(spans):
        total, reached = total + max(0, end - max(start, reached)), max(reached, end)
    return total


class Desk:
    def __init__(self, root, agent, contender, speed):
        self._uses_launch = contender.name == OURS and not speed  # It would wake a suspended server; see `pause`.
        self.root, self.agent, self.driver, self.contender = root, agent, DRIVERS[agent], contender
        self.relay, self.home = Relay(contender.port, contender.resume), root / "home"
        self.variables = {"HOME": str(self.home), "PATH": f"{root}/bin:/usr/bin:/bin", "TZ": "Etc/GMT+12"}
        for folder in (self.home, root / "bin"):
            folder.mkdir()
        self.driver.link(agent, root / "bin")
        (root / "bin/node").symlink_to(next(PACKAGES.glob("node-linux-*/bin/node")))
        self.driver.prepare(self.home)

        self._steps_file = root / "model-steps"
        self._steps_file.touch()
        folder = scripted.save(root / MODEL_FOLDER, "qwen3.5", contender.engine, model_file="model.py")
        shutil.copy(Path(__file__).with_name("model.py"), folder)
        day = {
            "replies": script.replies_for(self.driver),
            "summary": script.SUMMARY,
            "summary_mark": script.SUMMARY_MARK,
        }
        day |= {"speed": speed, "steps_file": str(self._steps_file)}
        (folder / "day.json").write_text(json.dumps(day))

    def open_project(self, name):
        self.project = self.root / name
        self.project.mkdir()
        for number in range(NUM_FILES):
            (self.project / f"part{number}.py").write_text(f"# {name}\n" + _module(f"{name}{number}"))
        subprocess.run(["git", "init", "-q", "-b", "main"], cwd=self.project, check=True)

    def model_steps(self):
        """Returns when each of the model's steps began and ended, and the prompt tokens that it computed."""
        lines = map(str.split, self._steps_file.read_text().splitlines())
        return [(float(start), float(end), int(count)) for start, end, count in lines]

    def tokens_computed(self):
        return sum(count for _, _, count in self.model_steps())

    def keep_records(self, folder):
        """Keeps the server's log and the requests, for finding out why a step waited."""
        shutil.copy(self.root / "server.log", folder)
        for number, exchange in enumerate(self.relay.exchanges):
            (folder / f"request-{number:02}-{self.waits([exchange])[0]}-tokens.json").write_bytes(exchange.body)

    def pause(self, seconds):
        """Lets the server idle that long after its last reply; or, given None, until the model has nothing to do."""
        if seconds:
            time.sleep(max(0, self.relay.exchanges[-1].ended + seconds - time.time()))
            self.contender.suspend()  # Until the next request, or the agent's start would lengthen the pause.
        else:
            time.sleep(_QUIET_SECONDS)
            until(lambda: time.time() - self._steps_file.stat().st_mtime > _QUIET_SECONDS, _STEP_SECONDS)

    def _start(self, arguments, window, through_launch, is_talked_to):
        env = dict(self.variables)
        endpoint = Endpoint(f"http://127.0.0.1:{self.relay.port}", MODEL_FOLDER, MODEL_FOLDER, window)
        if self.agent not in AGENTS:
            self.driver.configure(endpoint, self.home)
            command = [self.agent, *arguments]
        elif self._uses_launch and through_launch:
            flags = ["--address", self.contender.daemon.address, "--port", self.relay.port, "--max-context", window]
            command = [BIN / "kvstore-cli", "launch", self.agent, *flags, "--", *arguments]
        else:
            arguments, env = AGENTS[self.agent].invocation(endpoint, arguments, env)
            command = [self.agent, *arguments]
        streams = {
            "stdin": subprocess.PIPE if is_talked_to else subprocess.DEVNULL,
            "stdout": subprocess.PIPE,
            "stderr": subprocess.STDOUT,
        }
        env["PWD"] = str(self.project)
        return subprocess.Popen(
            list(map(str, command)), cwd=self.project, env=env, text=True, process_group=0, **streams
        )

    def run(self, arguments, window=WINDOW, cancels_when=None, through_launch=True, talk=None):
        """Runs the agent once, and returns its exit code, its output, and its exchanges with the server.

        `cancels_when` is asked, with the exchanges so far, whether to press Ctrl-C. `talk` is given the process.
        """
        first = len(self.relay.exchanges)
        with self._start(arguments, window, through_launch, bool(talk)) as process:
            try:
                if cancels_when:
                    until(
                        lambda: process.poll() is not None or cancels_when(self.relay.exchanges[first:]), _STEP_SECONDS
                    )
                    process.send_signal(signal.SIGINT)
                output = talk(process) if talk else ""
                output += process.communicate(timeout=_STEP_SECONDS)[0]
            finally:
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL)
        exchanges = self.relay.exchanges[first:]
        until(lambda: all(each.ended for each in exchanges))
        return process.returncode, output, exchanges

    def waits(self, exchanges):
        """Returns the prompt tokens that the model computed while these requests waited, and the seconds of that wait.

        A request waits until the first token that follows its last prefill step. What comes after its last token is
        work ahead, even if the response is still on its way.
        """
        steps, waited_for, spans = self.model_steps(), set(), []
        for exchange in exchanges:
            during = [step for step in steps if exchange.started < step[1] < exchange.ended]
            last_token = max((end for _, end, count in during if not count), default=exchange.ended)
            prefills = [step for step in during if step[2] and step[1] < last_token]
            prefilled = max((end for _, end, _ in prefills), default=exchange.started)
            first_token = min(
                (end for _, end, count in during if not count and end > prefilled), default=exchange.ended
            )
            waited_for.update(prefills)
            spans.append((exchange.started, first_token))
        return sum(count for _, _, count in waited_for), _covered(spans)
