"""`kvstore-cli launch`, with a real server and a stand-in for each agent."""

import asyncio
import http.server
import itertools
import json
import os
import pty
import select
import shutil
import signal
import subprocess
import sys
import threading
import tomllib
from contextlib import ExitStack, contextmanager

import psutil
import pytest

import forking
import scripted
from harness import BIN, free_port, until
from kvstore_client.api.backend.awake import KeepAwake
from kvstore_client.launch.agents import AGENTS, Endpoint

KEY = "a-key-that-must-not-show"
STATE = "Library/Application Support" if sys.platform == "darwin" else ".local/state"
# It prints what it was given, and then obeys each line of its input.
STAND_IN = f"""#!{sys.executable} -IS
import json, os, signal, sys, threading
signals, wakeup = os.pipe()  # A handler would not run for a signal that comes just before a read.
os.set_blocking(wakeup, False)
signal.set_wakeup_fd(wakeup)
signal.signal(signal.SIGINT, lambda *_: None)
def tell_of_signals():
    while os.read(signals, 1):
        os.write(1, b"interrupted\\n")
threading.Thread(target=tell_of_signals, daemon=True).start()
print(json.dumps({{"arguments": sys.argv[1:], "environment": dict(os.environ), "pid": os.getpid()}}), flush=True)
for line in sys.stdin:
    exec(line)
"""


def install(home, name, text=STAND_IN):
    (home.folder / "bin" / name).write_text(text)
    (home.folder / "bin" / name).chmod(0o755)


@contextmanager
def launched(home, *arguments, **variables):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command, env = [BIN / "kvstore-cli", "launch", *arguments], home.env | variables
    if forking.can_fork(forking.COMMAND_LINE, env):
        process = forking.Fork(command, forking.COMMAND_LINE, env=env, text=True, bufsize=1, **pipes)
    else:
        process = subprocess.Popen(
            list(map(str, command)), env=env, text=True, bufsize=1, start_new_session=True, **pipes
        )
    with process:
        try:
            yield process
        finally:
            process.kill()


def given_to(launch):
    line = launch.stdout.readline()
    assert line, launch.stderr.read()
    return json.loads(line)


def servers_on(port):
    found = [
        each for each in psutil.process_iter(["cmdline"]) if {"serve", str(port)} <= set(each.info["cmdline"] or ())
    ]
    return [each for each in found if each.status() != psutil.STATUS_ZOMBIE]


def ask(url, key, model):
    import openai

    with openai.OpenAI(base_url=url, api_key=key, http_client=openai.DefaultHttpxClient(trust_env=False)) as api:
        reply = api.chat.completions.create(model=model, messages=[{"role": "user", "content": scripted.say("Hi.")}])
    return reply.choices[0].message.content


def codex_settings(arguments):
    return tomllib.loads("\n".join(value for flag, value in itertools.pairwise(arguments) if flag == "-c"))


def test_agents_share_one_server_which_stops_with_the_last(home, tmp_path):
    folder, port = scripted.save(tmp_path / "model", "qwen3.5", max_position_embeddings=65536), free_port()
    for name in AGENTS:
        install(home, name)
    install(home, "caffeinate", f'#!/bin/sh\necho "$@" > {tmp_path}/awake\n')
    flags = ["--model", folder, "--port", port, "--trust-remote-code"]
    with ExitStack() as stack:
        first = stack.enter_context(launched(home, "claude", *flags, "--api-key", KEY, "--", "-p", "--model", "--"))
        second = stack.enter_context(launched(home, "codex", *flags, "--", "exec", KVSTORE_API_KEY=KEY))
        claude, codex = given_to(first), given_to(second)
        (server,) = servers_on(port)
        assert home.status()
        for pid in (first.pid, server.pid, claude["pid"], codex["pid"]):
            assert KEY not in " ".join(psutil.Process(pid).cmdline())

        assert claude["arguments"] == ["--permission-mode", "acceptEdits", "-p", "--model", "--"]
        variables = claude["environment"]
        assert variables["CLAUDE_CODE_MAX_CONTEXT_TOKENS"] == "65536"
        assert not (tmp_path / "awake").exists()
        assert ask(*(variables[f"ANTHROPIC_{name}"] for name in ("BASE_URL", "AUTH_TOKEN", "MODEL"))) == "Hi."
        until(lambda: (tmp_path / "awake").exists() and (tmp_path / "awake").read_text() == f"-i -w {server.pid}\n")

        for arguments, variables, words in [
            (["--model", tmp_path], {"KVSTORE_API_KEY": KEY}, f"runs {folder}; leave out --model"),
            ([], {}, "wants its key"),
        ]:
            refused = home.cli("launch", "opencode", "--port", port, *arguments, **variables)
            assert (refused.returncode, refused.stdout) == (1, "") and words in refused.stderr

        first.send_signal(signal.SIGINT)
        assert first.stdout.readline() == "interrupted\n"
        output, errors = first.communicate("sys.exit(7)\n")
        assert (first.returncode, output) == (7, "") and "INFO" not in errors

        settings = codex_settings(codex["arguments"])
        provider = settings["model_providers"][settings["model_provider"]]
        assert (settings["model_context_window"], codex["arguments"][-1]) == (65536, "exec")
        assert ask(provider["base_url"], codex["environment"][provider["env_key"]], settings["model"]) == "Hi."

        hang_up = "os.kill(os.getppid(), signal.SIGHUP); print(signal.getsignal(signal.SIGHUP).name)"
        command = [shutil.which("nohup"), BIN / "kvstore-cli", "launch", "codex", "--port", str(port)]
        done = subprocess.run(
            command, input=hang_up, env=home.env | {"KVSTORE_API_KEY": KEY}, capture_output=True, text=True
        )
        assert (done.returncode, done.stdout.splitlines()[-1]) == (0, "SIG_IGN")

        arguments = ["--port", port, "--max-context", 40000, "--temp", 1]
        third = stack.enter_context(launched(home, "opencode", *arguments, KVSTORE_API_KEY=KEY))
        opencode = given_to(third)
        provider = json.loads(opencode["environment"]["OPENCODE_CONFIG_CONTENT"])["provider"]["kvstore"]
        assert provider["models"] == {"default_model": {"name": "model", "limit": {"context": 40000, "output": 5000}}}
        assert "--temp had no effect" in third.stderr.readline()
        second.kill()
        second.wait()
        assert ask(provider["options"]["baseURL"], KEY, "default_model") == "Hi."

        third.terminate()
        assert third.wait(60) == 128 + signal.SIGTERM
        assert not psutil.pid_exists(opencode["pid"]) and not servers_on(port)
    assert json.loads(home.cli("stats", "--json").stdout)["puts"] > 0


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_launch_that_ends_while_it_waits_leaves_no_server(home, number):
    install(home, "claude")
    port = free_port()
    with launched(home, "claude", "--model", "/nowhere", "--port", port, "--address", home.address) as launch:
        until(lambda: servers_on(port))
        launch.send_signal(number)
        assert launch.wait(60) in (128 + number, -number)
        until(lambda: not servers_on(port))
    assert "nowhere" not in (home.folder / f"{STATE}/kvstore/serve-{port}.log").read_text()


def test_what_is_wrong_gets_one_line(home):
    def refusal(*arguments, code=1):
        done = home.cli("launch", *arguments)
        assert (done.returncode, done.stdout) == (code, "")
        return done.stderr.splitlines()

    assert refusal("codex", "--model", "m", code=127) == [
        "Codex is not on the PATH. Install it with `npm install -g @openai/codex`."
    ]
    install(home, "claude")
    for arguments, words in [
        (["--port", free_port()], "give --model"),
        (["--model", "m", "--continue"], "--continue; the agent's own go after --"),
        (["--model", "m", "--port", 0], "--port cannot be 0"),
        (["--model", "m", "--budget", "lots"], "lots"),
    ]:
        (line,) = refusal("claude", *arguments)
        assert words in line

    headers = []

    class Other(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            headers.append(str(self.headers))
            self.wfile.write(b'HTTP/1.0 200 OK\r\n\r\n{"status": "ok"}')

    with http.server.HTTPServer(("127.0.0.1", 0), Other) as other:
        threading.Thread(target=other.handle_request, daemon=True).start()
        (line,) = refusal("claude", "--model", "m", "--port", other.server_port, "--api-key", KEY)
    assert "another program" in line and KEY not in headers[0]
    assert not home.status()

    *_, line = refusal("claude", "--model", home.folder, "--port", free_port())
    assert f"the server did not start: cannot load {home.folder}" in line


def test_ctrl_c_and_ctrl_z_reach_the_agent_as_if_the_shell_had_started_it(home):
    install(home, "claude")
    code = "import os, sys; from kvstore_client.launch.foreground import run; sys.exit(run(['claude'], os.environ))"
    keyboard, terminal = pty.openpty()
    # An interactive shell, since job control is the shell's.
    take_terminal = "import os, pty; os.login_tty(0); os.execv('/bin/bash', ['bash', '--norc', '--noediting', '-i'])"
    seen = bytearray()

    def type_and_see(keys, expected):
        os.write(keyboard, keys.encode())
        while expected.encode() not in seen:
            assert select.select([keyboard], [], [], 60)[0], f"{expected!r} did not follow {keys!r}: {seen.decode()}"
            seen.extend(os.read(keyboard, 65536))
        before, _, after = seen.partition(expected.encode())
        seen[:] = after
        return before.decode()

    with subprocess.Popen([sys.executable, "-c", take_terminal], stdin=terminal, env=home.env) as shell:
        try:
            type_and_see(f'{sys.executable} -c "{code}"\n', '"pid"')
            type_and_see("\x03", "interrupted")
            assert "interrupted" not in type_and_see("print(6 * 7, flush=True)\n", "42")
            for suspend in ("\x1a", "os.kill(os.getpid(), signal.SIGSTOP)\n"):
                type_and_see(suspend, "Stopped")
                type_and_see("fg\nprint(6 * 7, flush=True)\n", "42\r")
            # The shell must not take the keyboard from an agent that has not stopped.
            type_and_see("signal.signal(signal.SIGTSTP, lambda *_: None); print(6 * 7, flush=True)\n", "42\r")
            assert "Stopped" not in type_and_see("\x1a", "interrupted")
            assert "Stopped" not in type_and_see("print(6 * 7, flush=True)\n", "42\r")
            assert "Stopped" not in type_and_see("sys.exit(5)\n", "bash-")
            type_and_see("echo code $?\n", "code 5")
        finally:
            shell.send_signal(signal.SIGHUP)
            os.close(keyboard)
            os.close(terminal)


def test_the_users_providers_and_proxies_are_kept_out_and_their_preferences_kept():
    endpoint = Endpoint("http://127.0.0.1:8080", "default_model", "a model", 131072)
    hosted = ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "ANTHROPIC_CUSTOM_HEADERS", "CLAUDE_CODE_OAUTH_TOKEN")
    theirs = dict.fromkeys((*hosted, "CLAUDE_CODE_USE_BEDROCK"), "theirs") | {"API_TIMEOUT_MS": "5", "NO_PROXY": "lan"}
    arguments, variables = AGENTS["claude"].invocation(endpoint, ["--permission-mode=plan"], theirs)
    assert "theirs" not in variables.values() and arguments == ["--permission-mode=plan"]
    assert (variables["API_TIMEOUT_MS"], variables["no_proxy"]) == ("5", "lan,127.0.0.1")
    _, variables = AGENTS["claude"].invocation(endpoint, [], {"no_proxy": "lan", "NO_PROXY": "office"})
    assert (variables["no_proxy"], variables["NO_PROXY"]) == ("lan,127.0.0.1", "office,127.0.0.1")

    arguments, _ = AGENTS["codex"].invocation(endpoint, ["exec", "-c", "model_context_window=9000", "Go."], {})
    assert arguments[:2] == ["exec", "-c"] and arguments[-3:] == ["-c", "model_context_window=9000", "Go."]

    theirs = {"OPENCODE_CONFIG_CONTENT": '{"model": "hosted/large", "share": "disabled"}'}
    config = json.loads(AGENTS["opencode"].invocation(endpoint, [], theirs).environment["OPENCODE_CONFIG_CONTENT"])
    assert (config["model"], config["share"]) == ("kvstore/default_model", "disabled")


def test_a_mac_stays_awake_until_a_while_after_the_last_request(home, monkeypatch):
    install(home, "caffeinate", "#!/bin/sh\nexec /bin/sleep 100\n")
    monkeypatch.setenv("PATH", home.env["PATH"])
    awake, before = KeepAwake(linger_seconds=0.01), set(psutil.Process().children())

    async def running_after_a_while():
        await asyncio.sleep(0.05)
        return set(psutil.Process().children()) - before

    async def requests():
        with awake.during_request():
            first = await running_after_a_while()
        with awake.during_request():
            with awake.during_request():
                pass
            assert len(first) == 1 and await running_after_a_while() == first
        assert not await running_after_a_while()

    asyncio.run(requests())
