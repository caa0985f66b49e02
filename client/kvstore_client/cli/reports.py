"""stats, ls and misses."""

import json
import time
from contextlib import suppress
from typing import Any

import click

from kvstore_client.cli.common import connect, json_option

_ADVICE = {
    "nothing_stored": "Normal for a first prompt. Otherwise the weights, adapter, salt or mlx-lm version changed.",
    "other_settings": "Use the same kv_bits, group size, max_kv_size and draft model on every worker.",
    "diverged": "Normal for a new conversation. Otherwise look at that token for a date, an id or reordered tools.",
    "no_checkpoint": "Generate through stream_generate or serve: they leave a checkpoint here for next time.",
    "damaged": "The next put repairs it. If it recurs, run `kvstore-cli check` and look at the disk.",
    "evicted": "Raise --disk-budget or the model's quota, pin the prompt, or give other models a quota.",
    "busy": "Raise --budget, or run fewer transfers at once.",
}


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
    """Show how full the tiers are, and how often they hit."""
    client = connect()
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
@json_option
def ls(model: str | None, as_json: bool) -> None:
    """List the stored models, or the prompts of one MODEL."""
    from kvstore_client.client import as_dict

    if model is None:
        _show(as_json, connect().stats()["models"], "models")
    else:
        _show(as_json, as_dict(connect().link.list(model)), "prompts")


@click.command()
@click.option("-n", "--count", type=click.IntRange(1), default=20, help="How many. The daemon keeps 100.")
@json_option
def misses(count: int, as_json: bool) -> None:
    """Show the latest misses, and what would help."""
    latest = connect().stats()["recent_misses"][-count:]
    _show(as_json, [miss | {"advice": _ADVICE.get(miss["kind"], "")} for miss in latest], "misses")


COMMANDS = (stats, ls, misses)
