"""How each agent is run without a terminal, and which of its tools the script calls."""

import json

from harness import TESTS

PACKAGES = TESTS.parent / ".tools/agents/node_modules"


class Driver:
    """A feature that an agent lacks is None."""

    program: str
    """A pattern under PACKAGES. No install script has run, so it names the program itself where there is one."""
    plan_mode = None
    """Its arguments."""
    load_tool = None
    """The call that loads a deferred tool."""
    compact_command = None
    full_window = 16_384
    """Without such a command: a window that the day's last conversation has filled, so that the agent compacts."""

    def link(self, name, folder):
        (folder / name).symlink_to(next(PACKAGES.glob(self.program)))

    def prepare(self, home):
        """Writes what a user of these features would have in their home."""

    def delegate(self, tasks):
        """Returns the calls, reply by reply, that have sub-agents do these tasks."""


class Claude(Driver):
    program = "@anthropic-ai/claude-code-linux-*/claude"
    plan_mode = ("--permission-mode", "plan")
    compact_command = "/compact"
    load_tool = ("ToolSearch", {"query": "select:NotebookEdit", "max_results": 1})

    def arguments(self, message, resumes):
        return ["-p", message, *(["--continue"] if resumes else [])]

    def shell(self, command):
        return "Bash", {"command": command, "description": "Show a file"}

    def delegate(self, tasks):
        fields = {"description": "Read a module", "subagent_type": "general-purpose", "run_in_background": False}
        return [[("Agent", fields | {"prompt": task}) for task in tasks]]


class Codex(Driver):
    program = "@openai/codex-linux-*/vendor/*/bin/codex"
    plan_mode = ()  # See codex_session.py.

    def arguments(self, message, resumes):
        return ["exec", *(["resume", "--last"] if resumes else []), message]

    def shell(self, command):
        return "exec_command", {"cmd": command}

    def delegate(self, tasks):
        wait = ("multi_agent_v1__wait_agent", {"targets": ["{agent_id}"], "timeout_ms": 600_000})
        return [[call] for task in tasks for call in (("multi_agent_v1__spawn_agent", {"message": task}), wait)]


class OpenCode(Driver):
    program = "opencode-linux-*64/bin/opencode"
    plan_mode = ("--agent", "plan")

    def arguments(self, message, resumes):
        return ["run", *(["--continue"] if resumes else []), message]

    def shell(self, command):
        return "bash", {"command": command, "description": "Show a file"}

    def delegate(self, tasks):
        return [
            [("task", {"description": "Read a module", "prompt": task, "subagent_type": "general"}) for task in tasks]
        ]


class Pi(Driver):
    """`launch` does not know it, since it takes a server's address only from a file."""

    program = ".bin/pi"
    load_tool = ("tool_search", {"query": "edit a notebook"})
    full_window = 24_000

    def prepare(self, home):
        (home / ".pi/agent/extensions").mkdir(parents=True)
        settings = {"defaultTools": ["+tool_search"], "compaction": {"keepRecentTokens": 2000}}
        (home / ".pi/agent/settings.json").write_text(json.dumps(settings))
        tool = {"name": "edit_notebook", "label": "Notebook", "description": "Edit a notebook", "exposure": "deferred"}
        tool["parameters"] = {"type": "object", "properties": {"path": {"type": "string"}}}
        code = f"export default (pi) => pi.registerTool({{...{json.dumps(tool)}, execute: () => ({{content: []}})}});"
        (home / ".pi/agent/extensions/notebook.js").write_text(code)

    def configure(self, endpoint, home):
        model = {"id": endpoint.model, "contextWindow": endpoint.context_length, "maxTokens": endpoint.max_reply}
        provider = {"baseUrl": f"{endpoint.url}/v1", "api": "openai-completions", "apiKey": "none", "models": [model]}
        (home / ".pi/agent/models.json").write_text(json.dumps({"providers": {"kvstore": provider}}))

    def arguments(self, message, resumes):
        return ["--offline", "--model", "kvstore/default_model", *(["--continue"] if resumes else []), "-p", message]

    def shell(self, command):
        return "bash", {"command": command}


DRIVERS = {"claude": Claude(), "codex": Codex(), "opencode": OpenCode(), "pi": Pi()}
