"""launch: a coding agent in this terminal, with a server and a daemon behind it."""

import argparse
import os
import shutil
import sys
import time
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from kvstore.wire import options
from kvstore.wire.errors import InvalidInput, KVStoreError, Unavailable
from kvstore.wire.text import printable
from kvstore_client.api.backend import flags as flags_of_serve
from kvstore_client.cli import serve
from kvstore_client.cli.common import new_client
from kvstore_client.launch.agents import AGENTS, Endpoint

if TYPE_CHECKING:
    from kvstore_client.launch.probe import Probe
    from kvstore_client.launch.servers import SharedServer

_POLL_SECONDS = 0.05
_NOT_FOUND = 127  # A shell's exit code for a missing program.
_USED_WITH_ANY_SERVER = ("--model", "--host", "--port", "--max-context")


class _SplitAtDashes(click.Command):
    """Keeps what follows `--` apart. click would mix it with the flags that it does not know."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        end = args.index("--") if "--" in args else len(args)
        rest = super().parse_args(ctx, args[:end])
        ctx.params["agents_arguments"] = args[end + 1 :]
        return rest


def _hide_key() -> None:
    """Starts this process afresh if its arguments hold --api-key, with that in a variable, which `ps` does not show."""
    end = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--api-key")
    found, others = parser.parse_known_args(sys.argv[1:end])
    if found.api_key is not None:
        from kvstore_client.launch.servers import CLI

        os.execve(CLI[0], [*CLI, *others, *sys.argv[end:]], os.environ | {"KVSTORE_API_KEY": found.api_key})


def _parse_flags(engine: str, arguments: tuple[str, ...], aliases: tuple[str, ...]) -> argparse.Namespace:
    try:
        flags = flags_of_serve.parse_flags(engine, arguments, aliases)
    except InvalidInput as error:
        advice = "; the agent's own go after --" if str(error).startswith("unrecognized arguments") else ""
        raise InvalidInput(f"{error}{advice}") from None
    if not flags.port:
        raise InvalidInput("--port cannot be 0, since the agent must know it")
    return flags


def _await_shared(server: "SharedServer", probe: "Probe", model: str | None) -> Endpoint:
    """Waits for a server that a launch has started, and meanwhile shows a terminal the last line of its log."""
    from rich.console import Console
    from rich.live import Live
    from rich.spinner import Spinner
    from rich.text import Text

    spinner = Spinner("dots")

    def show() -> Spinner:
        spinner.update(text=Text(printable(server.last_words() or "Waiting for the model")))
        return spinner

    with Live(console=Console(stderr=True), get_renderable=show, transient=True):
        while server.is_running:
            with suppress(Unavailable):  # It does not listen yet; or it is on its way out, and its log will say why.
                return probe.await_model(model)
            time.sleep(_POLL_SECONDS)
    cause = server.last_words().removeprefix("Error: ") or "it left no message"
    raise KVStoreError(f"the server did not start: {cause} (its log is {server.log_file})")


def _flags_for_a_new_server(context: click.Context, arguments: tuple[str, ...]) -> list[str]:
    """Returns the names of the given flags that a running server takes no notice of."""
    names = [word.partition("=")[0] for word in arguments if word.startswith("--")]
    for flag, parameter in (("--engine", "engine"), ("--alias", "aliases")):
        if context.get_parameter_source(parameter) == ParameterSource.COMMANDLINE:
            names.append(flag)
    return [name for name in names if name not in _USED_WITH_ANY_SERVER]


def _say(message: str) -> None:
    click.echo(printable(message), err=True)


@click.command(cls=_SplitAtDashes, context_settings={"ignore_unknown_options": True})
@click.argument("agent", type=click.Choice(list(AGENTS)))
@serve.common_options
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED, metavar="[--model MODEL] [FLAGS] [-- ARGUMENTS]")
@click.pass_context
def launch(
    context: click.Context,
    /,
    agent: str,
    engine: str,
    aliases: tuple[str, ...],
    arguments: tuple[str, ...],
    agents_arguments: list[str],
    **daemon_flags: Any,
) -> None:
    """Run Claude Code, Codex or OpenCode on a local model.

    It starts a daemon and a server unless they run, and that server stops with the last agent that uses it.
    FLAGS are those of `serve --help`, and ARGUMENTS go to the agent. None of the agent's settings is edited.
    """
    from kvstore_client.launch import foreground
    from kvstore_client.launch.probe import Probe
    from kvstore_client.launch.servers import SharedServer

    flags = _parse_flags(engine, arguments, aliases)
    _hide_key()
    if not (program := shutil.which(agent)):
        _say(f"{AGENTS[agent].title} is not on the PATH. Install it with `npm install -g {AGENTS[agent].package}`.")
        context.exit(_NOT_FOUND)
    client, for_daemon = new_client(), serve.given_daemon_flags(daemon_flags)
    server, probe = SharedServer(flags.port), Probe(flags.host, flags.port, flags.api_key)
    context.with_resource(foreground.handling_signals(lambda number, _: sys.exit(128 + number)))

    def start_if_needed() -> bool:
        must_start = not (server.is_running or probe.is_listening())
        if must_start and not flags.model:
            raise InvalidInput(f"no server runs at {probe.address}, so give --model: a folder or a repository")
        serve.find_daemon(client, for_daemon)
        if must_start:
            given = context.find_root().params
            connection = [f"{options.flag(name)}={value}" for name, value in given.items() if value]
            server.start([f"--engine={engine}", *(f"--alias={each}" for each in aliases), *connection, *arguments])
        return must_start

    with server.using(start_if_needed) as has_started:
        is_shared = has_started or server.is_running
        endpoint = _await_shared(server, probe, flags.model) if is_shared else probe.await_model(flags.model)
        if not has_started and (unused := _flags_for_a_new_server(context, arguments)):
            _say(f"A server runs at {probe.address} already, so {', '.join(unused)} had no effect.")
        window = min(endpoint.context_length, flags.max_context or endpoint.context_length)
        invocation = AGENTS[agent].invocation(endpoint._replace(context_length=window), agents_arguments, os.environ)
        code = foreground.run([program, *invocation.arguments], invocation.environment)
        if is_shared and not server.is_running:
            _say(f"The server stopped before {AGENTS[agent].title} did; see {server.log_file}.")
    context.exit(code)
