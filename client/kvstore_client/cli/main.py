"""The command group."""

import logging
import os
from typing import Any

import click
from click.shell_completion import get_completion_class

from kvstore.wire.errors import KVStoreError
from kvstore.wire.text import printable
from kvstore_client.cli import archives, demo, manage, models, reports, serve, service


class _Group(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click ends quietly.
        except (KVStoreError, OSError, UnicodeError) as error:
            raise click.ClickException(printable(str(error))) from error


@click.group(cls=_Group, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.option(
    "--address", metavar="ADDRESS", help="unix:PATH or HOST:PORT. Default: $KVSTORE_ADDRESS, or the usual socket."
)
@click.option("--token-file", metavar="PATH", help="Holds the secret for TCP. Or set $KVSTORE_TOKEN.")
@click.option("--tls-ca", metavar="PATH", help="The certificate to trust for TCP.")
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


for _command in (
    *reports.COMMANDS,
    *manage.COMMANDS,
    *models.COMMANDS,
    *archives.COMMANDS,
    serve.serve,
    demo.demo,
    service.service,
):
    main.add_command(_command)
