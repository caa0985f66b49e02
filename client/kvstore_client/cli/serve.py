"""serve: the HTTP server, and a daemon for it if there is none."""

import threading
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from kvstore.wire import options
from kvstore.wire.addresses import UnixAddress
from kvstore.wire.errors import KVStoreError
from kvstore.wire.text import printable
from kvstore_client.api.backend import flags as flags_of_serve
from kvstore_client.cli.common import new_client

if TYPE_CHECKING:
    from kvstore_client.client import Client

_COMMON_OPTIONS = (
    click.option("--engine", type=click.Choice(["mlx-lm", "mlx-vlm"]), default="mlx-lm", help="Default: mlx-lm."),
    click.option(
        "--alias", "aliases", metavar="NAME", multiple=True, help="Another name for --model; may be repeated."
    ),
    click.option("--budget", metavar="SIZE", help="RAM for the daemon, if this starts one."),
    click.option("--disk-budget", metavar="SIZE", help="Its SSD space."),
    click.option("--dir", metavar="PATH", help="Its store's directory."),
)


def _find_daemon(client: "Client", flags: dict[str, Any], may_start: bool) -> str | None:
    """What there is to tell the user."""
    from kvstore_client.launch import daemons

    address, problem = client.connection.address, client.connection.problem()
    if isinstance(address, UnixAddress):
        daemons.restart_after_crashes(address)
    if not problem:
        unused = ", ".join(map(options.flag, flags))
        return f"kvstored is running already, so {unused} had no effect; see `kvstore-cli resize`." if flags else None
    if not (may_start and isinstance(address, UnixAddress)):
        return f"No daemon answers at {address} ({problem}). Serving without it until `kvstored` runs there."
    try:
        pid = daemons.start(client, flags | {"listen": (str(address),)})
    except (KVStoreError, OSError) as error:
        return f"Serving without a daemon, so nothing will be stored: {error}"
    if pid is None:
        return "Another server has just started kvstored."
    return f"Started kvstored (pid {pid}). It outlives this server; `kvstore-cli stop` stops it."


def find_daemon(client: "Client", flags: dict[str, Any]) -> None:
    """Starts a daemon with these flags unless one runs or --address names another's, and says what it did."""
    may_start = click.get_current_context().find_root().params["address"] is None or bool(flags)
    if message := _find_daemon(client, flags, may_start):
        click.echo(printable(message), err=True)


def given_daemon_flags(values: dict[str, Any]) -> dict[str, Any]:
    """Returns the flags that were given. A mistyped size is refused here, before the model is loaded."""
    flags = {name: value for name, value in values.items() if value is not None}
    if flags:
        options.resolve(flags)
    return flags


def common_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the options that serve and launch read themselves, and that no engine does."""
    for option in reversed(_COMMON_OPTIONS):
        command = option(command)
    return command


@click.command(context_settings={"ignore_unknown_options": True, "help_option_names": []})
@common_options
@click.option("--while-locked", type=click.Path(path_type=Path), hidden=True, help="For launch: see launch/servers.py.")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED, metavar="--model MODEL [FURTHER OPTIONS]")
@click.pass_context
def serve(
    context: click.Context,
    /,
    engine: str,
    aliases: tuple[str, ...],
    while_locked: Path | None,
    arguments: tuple[str, ...],
    **daemon_flags: Any,
) -> None:
    """Serve a model over HTTP, with its prompts in the store.

    It starts a daemon if none runs. Requests reach --model by its own name, as default_model, by an --alias, or by
    a hosted model's name such as gpt-4o.
    """
    if {"-h", "--help"} & set(arguments):
        click.echo(
            f"{context.get_help()}\n\nWith --engine {engine}, further {flags_of_serve.help_text(engine).lstrip()}"
        )
        return
    serving = flags_of_serve.parse_flags(engine, arguments, aliases)
    client, flags, is_loaded = new_client(), given_daemon_flags(daemon_flags), threading.Event()
    if while_locked:
        from kvstore_client.launch.servers import stop_when_unlocked

        stop_when_unlocked(while_locked, is_loaded)

    def after_loading() -> None:
        is_loaded.set()
        find_daemon(client, flags)

    from kvstore_client.engines import check_mlx_lm_for_serving, check_mlx_vlm

    check_mlx_lm_for_serving()
    if engine == flags_of_serve.MLX_VLM:
        check_mlx_vlm()
    from kvstore_client.api.backend import run

    run.serve(client, serving, after_loading)
