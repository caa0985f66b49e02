"""The command group."""

import itertools
import logging
import os
from typing import Any

import click
from click.shell_completion import get_completion_class

from kvstore.wire.errors import KVStoreError
from kvstore.wire.text import printable
from kvstore_client.cli import archives, daemon, demo, doctor, launch, manage, models, reports, serve, service

# Each may come before the command or after it.
_CONNECTION_OPTIONS = {
    "--address": ("ADDRESS", "unix:PATH or HOST:PORT. Default: $KVSTORE_ADDRESS, or the usual socket."),
    "--token-file": ("PATH", "Holds the secret for TCP. Or set $KVSTORE_TOKEN."),
    "--tls-ca": ("PATH", "The certificate to trust for TCP."),
}
_SECTIONS = {
    "Run": (launch.launch, serve.serve, *daemon.COMMANDS, service.service),
    "Look": (*reports.COMMANDS, doctor.doctor, demo.demo),
    "Manage": manage.COMMANDS,
    "Fill and move": (*models.COMMANDS, *archives.COMMANDS),
}


class _SectionedGroup(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click ends quietly.
        except (KVStoreError, OSError, UnicodeError) as error:
            raise click.ClickException(printable(str(error))) from error

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, commands in (_SECTIONS | {"Shell": (completion,)}).items():
            with formatter.section(title):
                formatter.write_dl([(f"{each.name:10}", each.get_short_help_str(200)) for each in commands])


@click.group(
    cls=_SectionedGroup,
    params=[click.Option([flag], metavar=what, help=text) for flag, (what, text) in _CONNECTION_OPTIONS.items()],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.version_option(package_name="mlx-kvstore")
def main(**_: Any) -> None:
    """Look at, and look after, the prompt caches that kvstored keeps."""
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    logging.getLogger("kvstore_client").addHandler(logging.NullHandler())  # Commands say it themselves.


@main.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
def completion(shell: str) -> None:
    """Print the script that completes these commands in a shell.

    For zsh, add to ~/.zshrc:  eval "$(kvstore-cli completion zsh)"
    """
    script = get_completion_class(shell)
    assert script
    click.echo(script(main, {}, "kvstore-cli", "_KVSTORE_CLI_COMPLETE").source())


def _pass_to_the_group(context: click.Context, option: click.Parameter, value: str | None) -> None:
    if value is not None:
        context.find_root().params[str(option.name)] = value


def _add_connection_options(command: click.Command) -> None:
    taken = {flag for option in command.params for flag in option.opts}
    for flag in _CONNECTION_OPTIONS.keys() - taken:
        command.params.append(click.Option([flag], hidden=True, expose_value=False, callback=_pass_to_the_group))
    for member in command.commands.values() if isinstance(command, click.Group) else ():
        _add_connection_options(member)


for _command in itertools.chain(*_SECTIONS.values()):
    _add_connection_options(_command)
    main.add_command(_command)
