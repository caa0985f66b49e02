"""demo: one prompt, answered before and after a restart of everything."""

import json
import signal
import subprocess
import sys
import tempfile
import time
from typing import Any

import click

from kvstore.wire.errors import KVStoreError
from kvstore.wire.text import printable
from kvstore_client.cli.common import json_option, progress_bar
from kvstore_client.cli.models import load_model

_LOGBOOK = """\
You keep the lighthouse on Skerry Point, and you answer questions from its logbook.

Monday. Wind from the south-west, force four, and a long swell. The lamp was lit at six and put out at seven. \
The supply boat brought lamp oil, flour, tea and a crate of oranges. The lens was cleaned.

Tuesday. Fog from dawn until noon. The horn sounded every two minutes. Three trawlers passed to the north, and \
one asked by radio for the state of the tide. The gallery rail was scraped and painted.

Wednesday. A gale from the west, force nine by midnight. Spray reached the second window. A shutter on the store \
room broke loose and was lashed down. No ships were seen.

Thursday. The wind fell in the morning. A grey seal lay on the landing stage all afternoon. The shutter was mended \
with new hinges, and the rain tank was found to be full.

Friday. Clear and cold. The clockwork that turns the lens was oiled and ran four seconds slow, so it was adjusted. \
A yacht anchored in the bay, and its crew came ashore for fresh water.

Saturday. Light rain. The stairs were swept, all one hundred and twelve of them. Two geese flew into the lantern \
glass at dusk and flew off unhurt.

Sunday. Calm. Letters were written for the next boat, which is due in eight days."""
_QUESTION = "What did the supply boat bring on Monday?"


def _answer(address: str, model_name: str) -> None:
    """The worker. It tells its parent what happens, one JSON line at a time."""
    from kvstore_client.client import Client

    def tell(**news: Any) -> None:
        print(json.dumps(news), flush=True)

    model, tokenizer = load_model(model_name)
    prompt = f"{_LOGBOOK}\n\n{_QUESTION}"
    if tokenizer.has_chat_template:
        prompt = tokenizer.apply_chat_template([{"role": "user", "content": prompt}], add_generation_prompt=True)
    with Client(address) as client:
        store, reply, seconds = client.for_model(model), "", 0.0
        started = time.perf_counter()
        for response in store.stream_generate(
            tokenizer, prompt, 24, prefill_step_size=32, prompt_progress_callback=lambda *now: tell(progress=now)
        ):
            seconds = seconds or time.perf_counter() - started
            reply += response.text
    tell(reply=reply, seconds=seconds, tokens=response.prompt_tokens, reused=response.cached_tokens, tier=response.tier)


def _run(folder: str, model: str, label: str) -> dict[str, Any]:
    from kvstore_client.client import Client
    from kvstore_client.launch.daemons import answers_soon, private_child, private_daemon

    with private_daemon(f"{folder}/store") as (address, daemon), Client(address) as client:
        if not answers_soon(client, daemon):
            raise KVStoreError("the demo's daemon did not start")
        with private_child(sys.executable, "-P", "-m", __name__, address, model, stdout=subprocess.PIPE) as worker:
            news = (json.loads(line) for line in worker.stdout or () if line.startswith(b'{"'))
            item: dict[str, Any] = next(news, {})  # The download has its own progress bars, so ours waits for this.
            if "progress" in item:
                with progress_bar(label) as advance:
                    while "progress" in item:
                        advance(*item["progress"])
                        item = next(news, {})
            if "reply" not in item:
                raise KVStoreError(item.get("error", "the demo's worker failed"))
            return dict(item)


@click.command()
@click.option("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", show_default=True)
@json_option
def demo(model: str, as_json: bool) -> None:
    """Answer a prompt before and after a restart."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="kvstore-demo-") as folder:
        click.echo(printable(f"Loading {model} in a worker, beside a private daemon."), err=True)
        cold = _run(folder, model, "Prefill, first run ")
        click.echo("Both have stopped. Starting a new daemon and a new worker.", err=True)
        warm = _run(folder, model, "Prefill, second run")
    agree, speedup = cold["reply"] == warm["reply"], cold["seconds"] / warm["seconds"]
    if as_json:
        click.echo(json.dumps({"cold": cold, "warm": warm, "replies_agree": agree, "speedup": speedup}, indent=2))
    else:
        click.echo(f"\nQuestion: {_QUESTION}")
        for name, run in (("First run", cold), ("After the restart", warm)):
            source = f" from {run['tier'].upper()}" if run["tier"] else ""
            reused = f"{run['reused']} of {run['tokens']} tokens reused{source}"
            click.echo(f"\n{name}: first token in {run['seconds']:.3f} s, {reused}\n  {printable(run['reply'])}")
        click.echo(f"\nThe first token came {speedup:.1f} times sooner. The replies {'agree' if agree else 'DIFFER'}.")
    sys.exit(0 if agree else 1)


if __name__ == "__main__":
    try:
        _answer(*sys.argv[1:])
    except KVStoreError as error:
        print(json.dumps({"error": str(error)}))
