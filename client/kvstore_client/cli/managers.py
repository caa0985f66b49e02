"""The systems that run the daemon at login: launchd on macOS, and systemd on Linux."""

import os
import plistlib
import re
import shlex
import subprocess
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any
from xml.parsers.expat import ExpatError

import platformdirs

from kvstore.wire.errors import KVStoreError

_STOP_SECONDS = 300  # Time to flush a full RAM tier. launchd may allow only 60.


def _run(*command: str) -> "subprocess.CompletedProcess[str]":
    try:
        return subprocess.run(command, capture_output=True, text=True, errors="replace")
    except FileNotFoundError:
        raise KVStoreError(f"this machine has no {command[0]}; run `kvstored` in some other way") from None


def _pid_in(*command: str) -> int | None:
    found = re.search(r"(?im)^\s*(?:Main)?pid ?= ?(\d+)$", _run(*command).stdout)
    return int(found[1]) if found else None


def _control(*command: str, check: bool = True) -> bool:
    done = _run(*command)
    if check and done.returncode:
        raise KVStoreError(f"`{' '.join(command)}` failed: {done.stderr.strip()}")
    return not done.returncode


class Launchd:
    """Controls the daemon as a launchd agent of this user."""

    label = "kvstore.kvstored"

    @property
    def path(self) -> Path:
        return Path.home() / "Library" / "LaunchAgents" / f"{self.label}.plist"

    def _has_desktop(self) -> bool:
        """A Mac that is used only over ssh has no `gui` domain."""
        return _control("launchctl", "print", f"gui/{os.getuid()}", check=False)

    def _loaded_as(self) -> list[str]:
        targets = (f"{domain}/{os.getuid()}/{self.label}" for domain in ("gui", "user"))
        return [target for target in targets if _control("launchctl", "print", target, check=False)]

    def render(self, command: list[str], environment: Mapping[str, str], is_installing: bool) -> str:
        """Returns the property list of an agent that runs `command` at login and after a failure."""
        agent = {
            "Label": self.label,
            "ProgramArguments": command,
            "EnvironmentVariables": dict(environment),
            "RunAtLoad": True,
            "KeepAlive": {"SuccessfulExit": False},
            "ExitTimeOut": _STOP_SECONDS,
            "ProcessType": "Interactive",  # Workers wait on it, so its disk access must not be throttled.
            "StandardErrorPath": command[command.index("--log-file") + 1],
            "Umask": 0o077,
        }
        if is_installing and not self._has_desktop():
            agent["LimitLoadToSessionType"] = "Background"  # The `user` domain takes no other kind.
        return plistlib.dumps(agent).decode()

    def _installed(self) -> dict[str, Any]:
        try:
            return dict(plistlib.loads(self.path.read_bytes())) if self.path.exists() else {}
        except (ValueError, ExpatError) as error:
            raise KVStoreError(f"{self.path} is not a valid property list ({error}); mend or remove it") from None

    def installed_variables(self) -> dict[str, str]:
        """Returns the environment variables in the installed property list, if there is one."""
        return dict(self._installed().get("EnvironmentVariables", {}))

    def installed_command(self) -> list[str]:
        """Returns the command that the installed property list runs; empty if there is none."""
        return [str(word) for word in self._installed().get("ProgramArguments", ())]

    def start(self) -> None:
        """Loads the installed agent, after unloading any that is loaded."""
        self.stop()
        domain = "user" if self._installed().get("LimitLoadToSessionType") == "Background" else "gui"
        _control("launchctl", "bootstrap", f"{domain}/{os.getuid()}", str(self.path))

    def stop(self) -> None:
        """Unloads the agent, and waits until it is gone.

        `bootout` returns before the job is gone, and a `bootstrap` would fail until it is.
        """
        for target in self._loaded_as():
            _control("launchctl", "bootout", target, check=False)
        deadline = time.monotonic() + _STOP_SECONDS
        while self._loaded_as():
            if time.monotonic() > deadline:
                raise KVStoreError(f"launchd has not stopped {self.label} in {_STOP_SECONDS} seconds")
            time.sleep(0.1)

    def halt(self) -> None:
        """Stops the daemon until the next login or start."""
        self.stop()

    def is_loaded(self) -> bool:
        """Returns True if launchd has the agent in the `gui` or the `user` domain."""
        return bool(self._loaded_as())

    def pid(self) -> int | None:
        """Returns the pid of the agent's process, or None if it is not running."""
        return next((_pid_in("launchctl", "print", target) for target in self._loaded_as()), None)


class Systemd:
    """Controls the daemon as a systemd user unit."""

    unit = "kvstored.service"

    @property
    def path(self) -> Path:
        return platformdirs.user_config_path() / "systemd" / "user" / self.unit

    @staticmethod
    def _quoted(word: str) -> str:
        return '"' + word.replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%") + '"'

    def render(self, command: list[str], environment: Mapping[str, str], is_installing: bool) -> str:
        """Returns the text of a unit that runs `command` at login and after a failure."""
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

    def installed_variables(self) -> dict[str, str]:
        """Returns no variables, since a reinstall has none to carry over.

        `systemctl edit` keeps additions in a file of their own, which a reinstall leaves alone.
        """
        return {}

    def installed_command(self) -> list[str]:
        """Returns the command that the installed unit runs; empty if there is none, or it cannot be read."""
        with suppress(OSError, ValueError):
            if found := re.search(r"(?m)^ExecStart=(.*)", self.path.read_text(encoding="utf-8")):
                return shlex.split(found[1].replace("%%", "%"))
        return []

    def start(self) -> None:
        """Reloads the unit files, then enables and restarts the unit."""
        for words in (["daemon-reload"], ["enable", self.unit], ["restart", self.unit]):
            _control("systemctl", "--user", *words)

    def stop(self) -> None:
        """Stops the unit and disables it, so that it does not start at the next login."""
        _control("systemctl", "--user", "disable", "--now", self.unit, check=False)

    def halt(self) -> None:
        """Stops the daemon until the next login or start."""
        _control("systemctl", "--user", "stop", self.unit, check=False)

    def is_loaded(self) -> bool:
        """Returns True if the unit is active."""
        return _control("systemctl", "--user", "is-active", self.unit, check=False)

    def pid(self) -> int | None:
        """Returns the unit's main pid: 0 if it is not running, or None if systemd reports none."""
        return _pid_in("systemctl", "--user", "show", "--property=MainPID", self.unit)


Manager = Launchd | Systemd
MANAGERS: dict[str, Manager] = {"launchd": Launchd(), "systemd": Systemd()}
NATIVE = "launchd" if sys.platform == "darwin" else "systemd"


def native_manager() -> Manager:
    """Returns launchd's manager on macOS, and systemd's elsewhere."""
    return MANAGERS[NATIVE]
