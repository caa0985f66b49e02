"""status, start, stop and logs: the daemon's process, however it was started."""

import json
import os
import signal
import socket
import sys
import time
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import click

from kvstore.wire import options
from kvstore.wire.addresses import UnixAddress, default_log_file
from kvstore.wire.errors import KVStoreError, Unavailable
from kvstore.wire.text import format_size, printable
from kvstore_client.cli.common import START_ADVICE, json_option, new_client, report
from kvstore_client.cli.managers import native_manager

if TYPE_CHECKING:
    from kvstore_client.client import Client

_STOP_SECONDS = 330
_SERVICE_START_SECONDS = 60
_FOLLOW_SECONDS = 0.5


def _local_pid(client: "Client") -> int | None:
    """Of the daemon at the client's address, whether or not it answers."""
    from kvstore.wire import occupant

    address = client.connection.address
    if isinstance(address, UnixAddress) and (last := occupant.read(address)) and occupant.is_a_daemon(last.pid):
        return last.pid
    if client.connection.problem():
        return None
    found = client.link.status()
    if found.host != socket.gethostname() or not occupant.is_a_daemon(found.pid):
        raise KVStoreError(f"the daemon at {address} runs on {found.host}, as pid {found.pid}; stop it there")
    return found.pid


@click.command()
@json_option
def status(as_json: bool) -> None:
    """Show the daemon, its workers and its problems. Exits 1 if none answers."""
    from kvstore_client.cli import views
    from kvstore_client.insight.status import daemon_status

    client = new_client()
    address = str(client.connection.address)
    if problem := client.connection.problem():
        pid = _local_pid(client)
        sentence = f"No daemon answers at {address} ({problem}). {START_ADVICE}"
        if pid:
            sentence = f"kvstored (pid {pid}) has {address}, but is starting, stopping or stuck ({problem})."
        report(as_json, {"running": False, "pid": pid, "address": address, "problems": [problem]}, sentence)
        sys.exit(1)
    facts = {"running": True, "address": address} | daemon_status(client)
    if as_json:
        click.echo(json.dumps(facts, indent=2))
    else:
        views.console().print(views.status(facts))


@click.command()
@options.daemon_flags
@json_option
def start(as_json: bool, **flags: Any) -> None:
    """Start the daemon in the background, with these flags for kvstored.

    Without flags, it starts the service if that is installed.
    """
    from kvstore_client.client import Client, as_dict
    from kvstore_client.insight.status import about_shared_key
    from kvstore_client.launch import daemons

    context = click.get_current_context()
    if (address := context.find_root().params["address"]) and not flags["listen"]:
        flags["listen"] = (address,)
    resolved, has_flags, service = options.resolve(flags), any(flags.values()), native_manager()
    client = context.with_resource(
        Client(str(resolved.listen[0]), token_file=resolved.token_file, tls_ca=resolved.tls_cert)
    )
    was_running = client.wait_ready(0)
    if was_running and any(value for name, value in flags.items() if name != "listen"):
        raise KVStoreError("kvstored is running already; `kvstore-cli stop` it first, or `resize` it")
    if not was_running and not has_flags and service.path.exists():
        service.start()
        if not client.wait_ready(_SERVICE_START_SECONDS):
            raise KVStoreError(f"the service was started, but no daemon answers at {resolved.listen[0]}")
    elif not was_running:
        was_running = daemons.start(client, flags) is None
    pid = client.link.status().pid
    stats = client.link.stats()
    about = f"(pid {pid}), with {format_size(stats.ram.budget_bytes)} of RAM"
    about += f" and {format_size(stats.ssd.budget_bytes)} of SSD"
    sentence = f"kvstored is running already {about}." if was_running else f"Started kvstored {about}."
    if stats.shared.problem:
        sentence += f" Shared tier: {stats.shared.problem}."
    elif key := about_shared_key(as_dict(stats.shared)):
        sentence += f" Shared key: {key}."
    report(as_json, {"pid": pid, "started": not was_running}, sentence)


def flush_before_stopping(client: "Client") -> str | None:
    """Flushes a running daemon's SSD tier, and returns why not all is durable, or None.

    It is done here, where it can be reported, and no service manager cuts it short.
    """
    with suppress(Unavailable):
        if client.wait_ready(0) and client.link.stats().ssd.budget_bytes:
            return client.link.flush().problem or None
    return None


@click.command()
@json_option
def stop(as_json: bool) -> None:
    """Stop the daemon, once it has written what it holds."""
    from kvstore.wire import occupant

    client = new_client()
    address, pid = client.connection.address, _local_pid(client)
    if pid is None:
        if isinstance(address, UnixAddress) and (crashed := occupant.read(address)):
            occupant.write(address, crashed._replace(restart_with=None))
        report(as_json, {"pid": None, "stopped": False}, f"No daemon is running at {address}.")
        return
    problem, service = flush_before_stopping(client), native_manager()
    if service.path.exists() and service.pid() == pid:
        service.halt()  # It would take a stop that could not write everything for a crash, and start another.
    with suppress(ProcessLookupError):
        os.kill(pid, signal.SIGTERM)
        os.kill(pid, signal.SIGCONT)  # Ctrl-Z may have paused it.
    deadline = time.monotonic() + _STOP_SECONDS
    while occupant.is_a_daemon(pid):
        if time.monotonic() > deadline:
            raise KVStoreError(f"kvstored has not stopped in {_STOP_SECONDS} seconds; `kill -9 {pid}` ends it")
        time.sleep(0.02)
    if problem:
        raise KVStoreError(f"stopped kvstored (pid {pid}), but not all was durable: {problem}")
    report(as_json, {"pid": pid, "stopped": True}, f"Stopped kvstored (pid {pid}).")


def _print_log_file(address: object, count: int) -> None:
    """That of a daemon that was started from here, and has stopped or crashed."""
    path = options.resolve({}).log_file or default_log_file()
    if not path.exists():
        raise KVStoreError(f"no daemon answers at {address}, and there is no log at {path}. {START_ADVICE}")
    click.echo(printable(f"No daemon answers at {address}. This is the end of {path}."), err=True)
    for line in path.read_text(encoding="utf-8", errors="replace").splitlines()[-count:]:
        click.echo(printable(line))


@click.command()
@click.option("-n", "--lines", "count", type=click.IntRange(1), default=50, help="How many. The daemon keeps 1,000.")
@click.option("-f", "--follow", is_flag=True, help="Go on printing new lines, across restarts.")
def logs(count: int, follow: bool) -> None:
    """Print the end of the daemon's log."""
    client = new_client()
    if client.connection.problem() and not follow:
        _print_log_file(client.connection.address, count)
        return
    pid, first = None, 0
    with suppress(KeyboardInterrupt):
        while True:
            try:
                current = client.link.status().pid
                found = client.link.logs(first if current == pid else 0)
            except Unavailable:
                if not follow:
                    raise
            else:
                for line in found.lines[-count:] if pid is None else found.lines:
                    click.echo(printable(line))
                pid, first = current, found.next
            if not follow:
                return
            time.sleep(_FOLLOW_SECONDS)


COMMANDS = (status, start, stop, logs)
