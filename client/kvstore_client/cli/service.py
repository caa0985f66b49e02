"""service: the daemon as a launchd agent on macOS, or as a systemd user unit on Linux."""

import os
import plistlib
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click
import platformdirs

from kvstore.wire import options
from kvstore.wire.addresses import TcpAddress, parse_address, state_directory
from kvstore.wire.errors import InvalidInput, KVStoreError
from kvstore_client.cli.common import json_option, new_client, report

_STOP_SECONDS = 300  # Time to flush a full RAM tier.


def _control(*command: str, check: bool = True) -> bool:
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except FileNotFoundError:
        raise KVStoreError(f"this machine has no {command[0]}; run `kvstored` in some other way") from None
    if check and done.returncode:
        raise KVStoreError(f"`{' '.join(command)}` failed: {done.stderr.strip()}")
    return not done.returncode


class _Launchd:
    label = "kvstore.kvstored"

    @property
    def path(self) -> Path:
        return Path.home() / "Library" / "LaunchAgents" / f"{self.label}.plist"

    def render(self, command: list[str], environment: Mapping[str, str]) -> str:
        agent = {
            "Label": self.label,
            "ProgramArguments": command,
            "EnvironmentVariables": dict(environment),
            "RunAtLoad": True,
            "KeepAlive": {"SuccessfulExit": False},
            "ExitTimeOut": _STOP_SECONDS,
            "ProcessType": "Interactive",  # Workers wait on it, so its disk access must not be throttled.
            "StandardErrorPath": str(state_directory() / "kvstored.log"),
            "Umask": 0o077,
        }
        return plistlib.dumps(agent).decode()

    def start(self) -> None:
        self.stop()
        _control("launchctl", "bootstrap", f"gui/{os.getuid()}", str(self.path))

    def stop(self) -> None:
        _control("launchctl", "bootout", f"gui/{os.getuid()}/{self.label}", check=False)

    def is_loaded(self) -> bool:
        return _control("launchctl", "print", f"gui/{os.getuid()}/{self.label}", check=False)


class _Systemd:
    unit = "kvstored.service"

    @property
    def path(self) -> Path:
        return platformdirs.user_config_path() / "systemd" / "user" / self.unit

    @staticmethod
    def _quoted(word: str) -> str:
        return '"' + word.replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%") + '"'

    def render(self, command: list[str], environment: Mapping[str, str]) -> str:
        words = [f":{command[0]}", *command[1:]]  # The colon stops systemd from expanding $.
        lines = [
            "[Unit]",
            "Description=kvstore: prompt caches for MLX",
            "",
            "[Service]",
            "ExecStart=" + " ".join(map(self._quoted, words)),
            *(f"Environment={self._quoted(f'{name}={value}')}" for name, value in environment.items()),
            "Restart=on-failure",
            "RestartSec=2",
            f"TimeoutStopSec={_STOP_SECONDS}",
            "UMask=0077",
            "",
            "[Install]",
            "WantedBy=default.target",
        ]
        return "\n".join(lines) + "\n"

    def start(self) -> None:
        for words in (["daemon-reload"], ["enable", self.unit], ["restart", self.unit]):
            _control("systemctl", "--user", *words)

    def stop(self) -> None:
        _control("systemctl", "--user", "disable", "--now", self.unit, check=False)

    def is_loaded(self) -> bool:
        return _control("systemctl", "--user", "is-active", self.unit, check=False)


_MANAGERS: dict[str, _Launchd | _Systemd] = {"launchd": _Launchd(), "systemd": _Systemd()}
_NATIVE = "launchd" if sys.platform == "darwin" else "systemd"


def _command(flags: dict[str, Any]) -> tuple[list[str], dict[str, str]]:
    """The daemon as this shell would start it. A service has neither its variables nor its directory."""
    resolved = options.resolve(flags)
    if not resolved.token_file and any(isinstance(address, TcpAddress) for address in resolved.listen):
        raise InvalidInput("a service that listens on TCP needs --token-file: secrets are not written into its file")
    command = [sys.executable, "-P", "-m", "kvstored"]
    for name, given in flags.items():
        if name == "listen" and (given or os.environ.get("KVSTORE_LISTEN")):
            command += [word for address in resolved.listen for word in ("--listen", str(address))]
        elif value := given or os.environ.get(f"KVSTORE_{name.upper()}"):
            is_path = name in options.PATH_OPTIONS
            command += [options.flag(name), os.path.abspath(os.path.expanduser(value)) if is_path else value]
    homes = ("XDG_CACHE_HOME", "XDG_CONFIG_HOME", "XDG_STATE_HOME")
    environment = {name: value for name in homes if (value := os.environ.get(name))}
    if address := os.environ.get("KVSTORE_ADDRESS"):
        environment["KVSTORE_ADDRESS"] = str(parse_address(address))
    for word in (*command, *environment.values()):
        if not word.isprintable():
            raise InvalidInput(f"{word!r} has a character that a service file cannot hold")
    return command, environment


@click.group()
def service() -> None:
    """Run the daemon at every login."""


@service.command()
@options.daemon_flags
@click.option("--print", "only_print", is_flag=True, help="Show the file, and install nothing.")
@click.option("--manager", type=click.Choice(list(_MANAGERS)), default=_NATIVE, help="With --print: whose file.")
def install(only_print: bool, manager: str, **flags: Any) -> None:
    """Install and start the service, with these flags for kvstored."""
    chosen = _MANAGERS[manager]
    text = chosen.render(*_command(flags))
    if only_print:
        click.echo(text, nl=False)
        return
    if manager != _NATIVE:
        raise click.UsageError(f"this machine uses {_NATIVE}; --manager goes with --print")
    resolved = options.resolve(flags)
    from kvstore_client.client import Client

    with Client(str(resolved.listen[0]), token_file=resolved.token_file) as client:
        if client.wait_ready(0) and not chosen.is_loaded():
            raise KVStoreError(f"a kvstored is already running at {resolved.listen[0]}; stop it first")
    state_directory().mkdir(mode=0o700, parents=True, exist_ok=True)
    chosen.path.parent.mkdir(parents=True, exist_ok=True)
    existed = chosen.path.exists()
    chosen.path.write_text(text, encoding="utf-8")
    try:
        chosen.start()
    except KVStoreError:
        if not existed:
            chosen.path.unlink()
        raise
    note = " Give the service its AWS_* variables too: see docs/shared-tier.md." if resolved.shared else ""
    report(False, None, f"Installed {chosen.path} and started it.{note}")


@service.command()
def uninstall() -> None:
    """Stop the service and remove it. The store stays."""
    manager = _MANAGERS[_NATIVE]
    if not manager.path.exists():
        click.echo("The service is not installed.")
        return
    manager.stop()
    manager.path.unlink()
    report(False, None, f"Removed {manager.path}.")


@service.command()
@json_option
def status(as_json: bool) -> None:
    """Say whether the service is installed and whether a daemon answers. Exits 1 if none does."""
    manager, client = _MANAGERS[_NATIVE], new_client()
    installed, address = manager.path.exists(), str(client.connection.address)
    loaded, answers = installed and manager.is_loaded(), client.wait_ready(0)
    state = f"installed at {manager.path}, and {'' if loaded else 'not '}loaded" if installed else "not installed"
    daemon = "A daemon answers" if answers else "No daemon answers"
    advice = "" if answers else " Start one with `kvstored` or `kvstore-cli service install`."
    facts = {
        "installed": installed,
        "loaded": loaded,
        "answers": answers,
        "file": str(manager.path),
        "address": address,
    }
    report(as_json, facts, f"The service is {state}. {daemon} at {address}.{advice}")
    sys.exit(0 if answers else 1)
