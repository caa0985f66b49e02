"""stats, ls and misses."""

import json
import signal
import threading
import time
from contextlib import suppress
from typing import Any

import click

from kvstore.wire.limits import MAX_LISTED
from kvstore_client.cli.common import connect, json_option, new_client, tokenizer_option

_CONVERSATIONS_ON_A_PAGE = 20


def _show(as_json: bool, facts: Any, view: str) -> None:
    if as_json:
        click.echo(json.dumps(facts, indent=2))
    else:
        from kvstore_client.cli import views

        views.console().print(getattr(views, view)(facts))


@click.command()
@click.option("--watch", is_flag=True, help="Keep it up to date, each second. With --json, one line each time.")
@json_option
def stats(watch: bool, as_json: bool) -> None:
    """Show the time saved, the hit rate, and how full the tiers are."""
    client = connect()
    if not as_json:
        client.link.status()  # An older daemon lacks this call and most of the figures, and the error says so.
    if not watch:
        _show(as_json, client.stats(), "stats")
        return
    from kvstore_client.cli import views

    with suppress(KeyboardInterrupt):
        while as_json:
            click.echo(json.dumps(client.stats()))
            time.sleep(1)
        views.watch(client)


@click.command()
@click.argument("model", required=False)
@click.option("--search", metavar="TEXT", default="", help="Only those that have these words anywhere, or this id.")
@click.option("--salt", help="Only those of this tenant or cache_salt.")
@click.option("--pinned", is_flag=True, help="Only those that are pinned.")
@click.option(
    "-n", "--count", type=click.IntRange(1, MAX_LISTED), help="How many on a page. Default: 20; 1000 in JSON."
)
@click.option("--page", type=click.IntRange(1, 10**6), default=1, help="Which page. The latest used come first.")
@tokenizer_option
@json_option
def ls(model: str | None, count: int | None, page: int, tokenizer: str | None, as_json: bool, **filters: Any) -> None:
    """List the stored models, or the conversations of one MODEL.

    Here and elsewhere, MODEL is any name that it was opened by, the last part of one, or the start of its id.
    """
    if model is None:
        if any(filters.values()) or count or page > 1:
            raise click.UsageError("give a MODEL to search or page through its conversations; `ls` lists the models")
        _show(as_json, connect().stats()["models"], "models")
        return
    from kvstore_client.insight.conversations import find_conversations

    count = count or (MAX_LISTED if as_json else _CONVERSATIONS_ON_A_PAGE)
    found = find_conversations(connect(), model, offset=(page - 1) * count, limit=count, tokenizer=tokenizer, **filters)
    _show(as_json, found | {"page": page, "pages": -(-found["matching"] // count)}, "conversations")


@click.command()
@click.option("-n", "--count", type=click.IntRange(1), default=10, help="How many. The daemon keeps 100.")
@tokenizer_option
@json_option
def misses(count: int, tokenizer: str | None, as_json: bool) -> None:
    """Show the misses that cost most, and the text behind them."""
    from kvstore_client.insight.misses import about_the_rest, explain_all

    response = connect().link.miss_groups()
    rows = explain_all(response, tokenizer)
    _show(as_json, rows[:count], "misses")
    more = f"And {len(rows) - count:,} more; see --count." if len(rows) > count else ""
    for note in () if as_json else filter(None, (more, about_the_rest(response, bool(rows)))):
        click.echo(f"\n{note}" if rows else note)


@click.command()
@click.option("--port", type=click.IntRange(0, 65535), default=0, help="On loopback. Default: any that is free.")
@click.option("--no-browser", "--no-open", is_flag=True, help="Only print the link.")
def dashboard(port: int, no_browser: bool) -> None:
    """Open a live page of the store in the browser."""
    import webbrowser

    from kvstore_client.dashboard.server import Dashboard

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with Dashboard(new_client(), port) as server, suppress(KeyboardInterrupt):
        click.echo(f"{server.link}\nThe link shows your prompts, so keep it private. Ctrl-C ends the dashboard.")
        if not no_browser:
            # On its own thread, since a text browser would not return until it is closed.
            threading.Thread(target=webbrowser.open, args=[server.one_time_link()], daemon=True).start()
        server.serve_forever()


COMMANDS = (stats, ls, misses, dashboard)
