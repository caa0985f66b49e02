"""serve: an engine's own server, and a daemon for it if there is none."""

import os
import subprocess
import sys
from typing import TYPE_CHECKING

import click

from kvstore.wire.addresses import UnixAddress, state_directory
from kvstore.wire.text import printable
from kvstore_client.cli.common import new_client

if TYPE_CHECKING:
    from kvstore_client.client import Client

_START_SECONDS = 60


def await_daemon(client: "Client", process: "subprocess.Popen[bytes]") -> bool:
    for _ in range(_START_SECONDS):
        if client.wait_ready(1):
            return True
        if process.poll() is not None:
            return client.wait_ready(2)  # Another server may have won the race to start one.
    return False


def _start_daemon(client: "Client") -> str:
    state_directory().mkdir(mode=0o700, parents=True, exist_ok=True)
    log_path = state_directory() / "kvstored.log"
    with open(os.open(log_path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600), "ab") as log:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "kvstored", "--listen", str(client.connection.address)],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    if not await_daemon(client, process):
        return f"kvstored did not start, so nothing will be stored; see {log_path}"
    if process.poll() is not None:
        return "Another server has just started kvstored."
    return (
        f"Started kvstored (pid {process.pid}, log {log_path}). It outlives this server; `kill {process.pid}` stops it."
    )


@click.command(context_settings={"ignore_unknown_options": True, "help_option_names": []})
@click.option("--engine", type=click.Choice(["mlx-lm", "mlx-vlm"]), default="mlx-lm")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
@click.pass_context
def serve(context: click.Context, engine: str, arguments: tuple[str, ...]) -> None:
    """Run mlx-lm's server, or with --engine mlx-vlm that one's, on the store."""
    client, given = new_client(), context.find_root().params

    def find_daemon() -> None:
        address = client.connection.address
        if problem := client.connection.problem():
            if given["address"] is None and isinstance(address, UnixAddress):
                message = _start_daemon(client)
            else:
                message = f"No daemon answers at {address} ({problem}). Serving without it until `kvstored` runs there."
            click.echo(printable(message), err=True)

    if engine == "mlx-vlm":
        from kvstore_client.vlm import server

        # With --reload the server is another process, so its client finds these where any client looks.
        os.environ |= {f"KVSTORE_{name.upper()}": value for name, value in given.items() if value}
        server.serve(list(arguments), find_daemon)
    else:
        from kvstore_client.serving import mlx_lm_engine, mlx_lm_server

        mlx_lm_engine.check_version()
        mlx_lm_server.serve(client, list(arguments), find_daemon)
