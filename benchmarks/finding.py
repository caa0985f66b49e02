"""Finding, pinning and evicting one conversation among many."""

import itertools
import random
from pathlib import Path

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from common import MIB, MODEL, Times, table, timed
from harness import Daemon
from kvstore.v1 import kvstore_pb2 as pb
from kvstore_client.insight.conversations import find_conversations
from verbs import narrow

COUNTS = (1_000, 10_000)
SYSTEM_TOKENS, OWN_TOKENS, TENANTS = 1_000, 500, 20


def _measure(count):
    file = hf_hub_download(MODEL, "tokenizer.json")
    tokenizer, rng = Tokenizer.from_file(file), random.Random(0)
    prose = tokenizer.encode("".join(page.read_text() for page in Path("docs").glob("*.md"))).ids
    cache, numbers = narrow(SYSTEM_TOKENS + OWN_TOKENS), itertools.count()
    with Daemon("--budget", "64M") as daemon:
        client = daemon.client(timeout=60)

        def put():
            number, start = next(numbers), rng.randrange(len(prose) - OWN_TOKENS)
            own = [*tokenizer.encode(f"Ticket {number}-x.").ids, *prose[start : start + OWN_TOKENS]][:OWN_TOKENS]
            store = client.for_id("model", salt=f"tenant {number % TENANTS}")
            store.identity.tokenizer = file
            assert store.put(prose[:SYSTEM_TOKENS] + own, cache)

        for _ in range(count):
            put()
        daemon.restart()
        memory = daemon.memory_bytes()

        def find(**options):
            seconds, found = timed(lambda: find_conversations(client, "model", **options))
            assert found["prompts"] and found["total"] >= count - 5
            return seconds

        def command(*arguments):
            seconds, done = timed(lambda: daemon.cli(*arguments, fresh=True))
            assert done.returncode == 0, done.stderr
            return seconds

        def after_a_put(work):
            put()
            return work()

        def act(verb):
            (row,) = client.link.list("model", offset=count // 2, limit=1).prompts
            return timed(lambda: verb(pb.Target(name="model", prompt=row.id)))[0]

        rows = {"The first `ls` after a start": Times([command("ls", "model")])}
        works = {
            "A later `ls`": lambda: command("ls", "model"),
            "`ls --search`": lambda: command("ls", "model", "--search", "ticket 777-x"),
            "The dashboard's list, while nothing changes": lambda: find(offset=count // 2),
            "The same after a put": lambda: after_a_put(find),
            "The same with a search open": lambda: after_a_put(lambda: find(search="ticket 777-x")),
            "Pinning one": lambda: act(lambda target: client.link.pin(pb.PinRequest(target=target, seconds=60))),
            "Evicting one": lambda: act(lambda target: client.link.evict(pb.EvictRequest(target=target))),
        }
        rows |= {name: Times(work() for _ in range(5)) for name, work in works.items()}
        return rows | {"The daemon's growth, MiB": f"{(daemon.memory_bytes() - memory) / MIB:.0f}"}


def conversations():
    few, many = map(_measure, COUNTS)
    header = ["", *(f"{count:,} conversations" for count in COUNTS)]
    table("Finding a conversation, in ms", header, [[name, few[name], many[name]] for name in few])
