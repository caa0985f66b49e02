"""Every command in this manual and in each release's runs, with a tiny model in place of the one that it names."""

import importlib.util
import json
import re
import shlex

import pytest

import tiny
import tiny_vlm
from caches import plain, prompt
from harness import cli, free_port
from manual import EXAMPLES, example
from servers import Server, VlmServer, user
from team import ONE_SEAWEED

NAME = "SmolLM2-135M-Instruct"
MODELS = re.compile(r"HuggingFaceTB/SmolLM2-135M-Instruct|mlx-community/Qwen3.5-9B-4bit|\bMODEL\b")
NOT_OURS = ("pip", "make", "export", "cd", "scp", "claude", "echo", "M=")
"""They install, set variables, or write the file that `Reader` has already."""
WITH_PROGRAMS = {"docs/serve.md", "docs/mlx-vlm.md", "docs/protocol.md"}
"""test_docs.py runs these pages' commands."""
GROUPS = {
    "start": ["README.md", "docs/agents.md"],
    "commands": ["docs/cli.md"],
    "tasks": ["docs/conversations.md", "docs/prompt-files.md", "docs/evicting.md", "docs/upkeep.md"],
}
SHARED = "docs/shared-tier.md"


def commands(*pages):
    """Returns the commands on some pages, today's first. A release's are left out if they have come already."""
    texts = (example(version, "sh", *pages).replace("\\\n", "") for version in EXAMPLES)
    lines = (shlex.join(shlex.split(line, comments=True)) for text in texts for line in text.splitlines())
    return [line for line in dict.fromkeys(lines) if line and not line.startswith(NOT_OURS)]


def test_no_page_with_commands_is_left_out():
    pages = {page for version in EXAMPLES.values() for page, blocks in version.items() if "sh" in blocks}
    assert pages == {SHARED, *WITH_PROGRAMS, *(page for group in GROUPS.values() for page in group)}


class Reader:
    """Types commands in a new home, whose agents and service manager do nothing."""

    def __init__(self, home, launch):
        self._home, self._launch = home, launch
        self._model = tiny.save("llama", home.folder / "models" / NAME)
        (home.folder / "system.txt").write_text("You are a terse assistant.\n")
        for name in ("claude", "codex", "systemctl", "launchctl"):
            (home.folder / "bin" / name).write_text("#!/bin/sh\n")
            (home.folder / "bin" / name).chmod(0o755)

    def run(self, *arguments):
        done = cli(*arguments, env=self._home.env, cwd=self._home.folder)
        assert done.returncode == 0, (arguments, done.stderr)
        return done.stdout

    def _conversation(self):
        """Returns the id of a stored conversation, and stores one if there is none."""
        if not self._home.status():
            self.run("start", "--budget", "256M")  # Without flags it would ask the service manager.
        if not json.loads(self.run("ls", "--json")):
            self.run("warm", "--model", self._model, "--prompt", "Be brief.")
        return json.loads(self.run("ls", NAME, "--json"))["prompts"][0]["id"]

    def _serve(self, flags, variables):
        kind, model = Server, self._model
        if "mlx-vlm" in flags:
            if not importlib.util.find_spec("mlx_vlm"):
                return
            kind, model = VlmServer, tiny_vlm.save("llama", self._home.folder / "vlm")
        rest = flags[flags.index("--model") + 2 :]
        server = self._launch(model, *rest, address=self._home.address, env=variables, kind=kind)
        assert server.chat([user("Hello")], model=str(model))[0]
        server.stop()

    def type(self, line):
        words = shlex.split(MODELS.sub(str(self._model), line))
        variables = dict([words.pop(0).split("=")]) if "=" in words[0] else {}
        program, verb, *rest = words
        if program == "kvstored":  # The same flags, in the background.
            self.run("stop")
            verb, rest = "start", [verb, *(word for word in rest if word != "&")]
        if verb == "serve":
            return self._serve(rest, variables)
        if verb == "launch":
            rest[1:1] = ["--port", free_port()]
        elif verb == "start" and self._home.status():
            self.run("stop")
        elif verb in ("ls", "evict", "pin", "unpin", "save", "quota") and str(self._model) in rest:
            listed_id = self._conversation()
            rest = [listed_id if word == "ID" else word for word in rest]
        return self.run(verb, *rest, *["--yes"] * (rest == ["--all"]))


@pytest.mark.parametrize("group", GROUPS)
def test_the_commands(home, launch, group):
    reader = Reader(home, launch)
    reader.run("start")
    output = [reader.type(line) or "" for line in commands(*GROUPS[group])]
    expected = {
        "start": ["ok    Packages"],
        "commands": ["Pinned", "Hit rate", "sound", "terse"],
        "tasks": ["Loaded", "Released"],
    }
    assert all(any(word in each for each in output) for word in expected[group]), output


@ONE_SEAWEED
def test_the_shared_tiers_commands(team, start_daemon, weed):
    start, trim = (shlex.split(line.replace("s3://bucket/prefix", team.url)) for line in commands(SHARED))
    daemon = start_daemon(*start[1:], env=weed.env)
    assert daemon.store().put(prompt(9), plain(prompt(9))) and daemon.flush()
    assert "Deleted 0 objects" in cli(*trim[1:]).stdout and team.paths()
