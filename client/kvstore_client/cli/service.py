"""service: the daemon as a launchd agent on macOS, or as a systemd user unit on Linux."""

import itertools
import os
import shlex
import sys
from pathlib import Path
from typing import Any

import click

from kvstore.wire import credentials, options
from kvstore.wire.addresses import TcpAddress, default_config_file, default_log_file, parse_address
from kvstore.wire.errors import InvalidInput, KVStoreError
from kvstore_client.cli import managers
from kvstore_client.cli.common import START_ADVICE, json_option, new_client, report
from kvstore_client.cli.daemon import flush_before_stopping
from kvstore_client.cli.managers import MANAGERS, Manager, native_manager

# Half of an old set of keys must not be mixed into a new one.
_KEYS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")


def _credentials_file() -> Path:
    return default_config_file().with_name("credentials.toml")


def _command(flags: dict[str, Any], manager: Manager) -> tuple[list[str], dict[str, str]]:
    from kvstore_client.launch import daemons

    resolved = options.resolve(flags)
    if not resolved.token_file and any(isinstance(address, TcpAddress) for address in resolved.listen):
        raise InvalidInput("a service that listens on TCP needs --token-file: secrets are not written into its file")
    if resolved.shared and not resolved.credentials:
        flags = flags | {"credentials": str(_credentials_file())}
    if isinstance(manager, managers.Launchd):  # systemd has its journal.
        flags = daemons.with_log_file(flags)
    command = [*daemons.DAEMON, *daemons.arguments_for(flags)]
    homes = ("XDG_CACHE_HOME", "XDG_CONFIG_HOME", "XDG_STATE_HOME")
    environment = {name: value for name in homes if (value := os.environ.get(name))}
    if address := os.environ.get("KVSTORE_ADDRESS"):
        environment["KVSTORE_ADDRESS"] = str(parse_address(address))
    for word in (*command, *environment.values()):
        if not word.isprintable():
            raise InvalidInput(f"{word!r} has a character that a service file cannot hold")
    return command, environment


def _keep_credentials(manager: Manager, resolved: options.Options) -> None:
    """In a private file: those that it has, those in the service file that is about to be replaced, and the shell's."""
    path, is_needed = _credentials_file(), resolved.shared and not resolved.credentials
    sources = [credentials.among(manager.installed_variables()), credentials.among(os.environ) if is_needed else {}]
    if not (is_needed or any(sources)):
        return
    kept = credentials.read(path) if path.exists() else {}
    for newer in sources:
        if newer.keys() & _KEYS:
            kept = {name: value for name, value in kept.items() if name not in _KEYS}
        kept |= newer
    if is_needed and not kept and isinstance(manager, managers.Launchd):
        raise InvalidInput("--shared needs the AWS_* variables in this shell, from which the service gets them")
    credentials.write(path, kept)


@click.group()
def service() -> None:
    """Run the daemon at every login."""


@service.command()
@options.daemon_flags
@click.option("--print", "only_print", is_flag=True, help="Show the file, and install nothing.")
@click.option("--manager", type=click.Choice(list(MANAGERS)), help="With --print: whose file.")
def install(only_print: bool, manager: str | None, **flags: Any) -> None:
    """Install and start the service, with these flags for kvstored."""
    chosen = MANAGERS[manager] if manager else native_manager()
    command, environment = _command(flags, chosen)
    if only_print:
        click.echo(chosen.render(command, environment, is_installing=False), nl=False)
        return
    if chosen is not native_manager():
        raise click.UsageError(f"this machine uses {managers.NATIVE}; --manager goes with --print")
    resolved = options.resolve(flags)
    from kvstore_client.client import Client

    with Client(str(resolved.listen[0]), token_file=resolved.token_file) as client:
        if client.wait_ready(0) and not chosen.is_loaded():
            raise KVStoreError(f"a kvstored is already running at {resolved.listen[0]}; `kvstore-cli stop` it first")
        flush_before_stopping(client)
    _keep_credentials(chosen, resolved)
    (resolved.log_file or default_log_file()).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    chosen.path.parent.mkdir(parents=True, exist_ok=True)
    existed = chosen.path.exists()
    earlier_flags = list(itertools.dropwhile(lambda word: not word.startswith("--"), chosen.installed_command()))
    chosen.path.write_text(chosen.render(command, environment, is_installing=True), encoding="utf-8")
    if existed:
        report(
            False, None, f"This replaces the service that was installed with {shlex.join(earlier_flags) or 'no flags'}."
        )
    try:
        chosen.start()
    except KVStoreError:
        if not existed:
            chosen.path.unlink()
        raise
    note = f" Its AWS_* variables are in {resolved.credentials or _credentials_file()}." if resolved.shared else ""
    report(False, None, f"Installed {chosen.path} and started it.{note}")


@service.command()
def uninstall() -> None:
    """Stop the service and remove it. The store stays."""
    manager = native_manager()
    if not manager.path.exists():
        click.echo("The service is not installed.")
        return
    flush_before_stopping(new_client())
    manager.stop()
    manager.path.unlink()
    report(False, None, f"Removed {manager.path}.")


@service.command()
@json_option
def status(as_json: bool) -> None:
    """Say whether the service is installed and whether a daemon answers. Exits 1 if none does."""
    manager, client = native_manager(), new_client()
    installed, address = manager.path.exists(), str(client.connection.address)
    loaded, answers = installed and manager.is_loaded(), client.wait_ready(0)
    state = f"installed at {manager.path}, and {'' if loaded else 'not '}loaded" if installed else "not installed"
    daemon = "A daemon answers" if answers else "No daemon answers"
    advice = "" if answers else f" {START_ADVICE}"
    facts = {
        "installed": installed,
        "loaded": loaded,
        "answers": answers,
        "file": str(manager.path),
        "address": address,
    }
    report(as_json, facts, f"The service is {state}. {daemon} at {address}.{advice}")
    sys.exit(0 if answers else 1)
