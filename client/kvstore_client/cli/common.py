"""What the commands share: the connection, argument types, and output."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import click

from kvstore.wire.errors import InvalidInput, KVStoreError
from kvstore.wire.text import parse_duration, parse_size, printable

if TYPE_CHECKING:
    from kvstore_client.client import Client


class _Parsed(click.ParamType):  # type: ignore[type-arg, unused-ignore]
    def __init__(self, name: str, parse: Callable[[str], int]) -> None:
        self.name, self._parse = name, parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int:
        try:
            return self._parse(value)
        except InvalidInput as error:
            self.fail(str(error), param, ctx)


START_ADVICE = "Start one with `kvstored`, or in the background with `kvstore-cli start`."
SIZE, DURATION = _Parsed("size", parse_size), _Parsed("duration", parse_duration)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
tokenizer_option = click.option(
    "--tokenizer", metavar="MODEL", help="The folder or downloaded model whose tokenizer to use, if it is not found."
)
prompt_id_option = click.option("--prompt", metavar="ID", help="Only this conversation, by its id in `ls MODEL`.")


def messages() -> Any:
    """Returns the protobuf module, imported only when a command runs so that --help and completion stay quick."""
    from kvstore.v1 import kvstore_pb2

    return kvstore_pb2


def new_client() -> "Client":
    """Returns a client for the command's connection options, which is closed when the command ends."""
    from kvstore_client.client import Client

    context = click.get_current_context()
    return context.with_resource(Client(**context.find_root().params))


def connect() -> "Client":
    """Returns a client whose daemon has just answered, or raises KVStoreError."""
    client = new_client()
    if problem := client.connection.problem():
        raise KVStoreError(f"no daemon answers at {client.connection.address} ({problem}). {START_ADVICE}")
    return client


def report(as_json: bool, facts: Any, sentence: str) -> None:
    """Prints `facts` as JSON if `as_json` is set, and `sentence` otherwise."""
    click.echo(json.dumps(facts, indent=2) if as_json else printable(sentence))


@contextmanager
def progress_bar(label: str) -> Iterator[Callable[[int, int], None]]:
    """Shows a progress bar on standard error, and yields a function of (done, total) that updates it."""
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True)) as progress:
        task = progress.add_task(label, total=None)
        yield lambda done, total: progress.update(task, completed=done, total=total)
