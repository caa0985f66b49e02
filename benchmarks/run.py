"""Runs the benchmarks that are named, or all. Tables go to build/bench."""

import os
import platform
import sys

import mlx.core as mx

import chats
import erasure
import finding
import footprint
import growth
import identity
import idle
import release
import restores
import saves
import scale
import serving
import shapes
import shared
import verbs
import vlm
from common import OUTPUT, WARM_POOL_BYTES, table

BENCHMARKS = {
    "ram": restores.ram,
    "ssd": restores.ssd,
    "shapes": shapes.local,
    "shapes-moved": shapes.through_files,
    "files": saves.files,
    "put": saves.first,
    "turn": saves.next_turn,
    "disk": saves.disk,
    "memory": saves.memory,
    "streaming": scale.streaming,
    "lookup": scale.lookup,
    "verbs": verbs.verbs,
    "conversations": finding.conversations,
    "evict-prompt": erasure.small_prompt,
    "evict-model": erasure.salted_model,
    "contention": scale.contention,
    "identity": identity.costs,
    "start": scale.start,
    "serve": release.short_chats,
    "vlm-decode": vlm.decode,
    "tiny-chats": release.tiny_chats,
    "prefill-wait": serving.beside_a_prefill,
    "restore-wait": release.pauses,
    "chat": release.long_chats,
    "footprint": footprint.together,
    "restart": footprint.restarts,
    "generate": chats.generate,
    "growth": growth.growth,
    "interruptions": idle.interruptions,
    "restarts": idle.restarts,
    "chat-shapes": chats.shapes,
    "vlm": vlm.beside_stock,
    "shared": shared.hits,
    "shared-first": shared.first_hits,
    "shared-local": shared.local_hits,
}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(BENCHMARKS):
        sys.exit(f"no benchmark is called {unknown.pop()!r}; there are {', '.join(BENCHMARKS)}")
    os.environ["TRANSFORMERS_VERBOSITY"] = "error"  # It warns of the model without arithmetic in every process.
    OUTPUT.mkdir(parents=True, exist_ok=True)
    (OUTPUT / "results.md").write_text("")
    mx.set_cache_limit(WARM_POOL_BYTES)
    machine = [platform.system(), mx.device_info()["device_name"], os.cpu_count(), mx.__version__]
    table("Machine", ["System", "Device", "Cores", "MLX"], [machine])
    for name in sys.argv[1:] or BENCHMARKS:
        BENCHMARKS[name]()
        mx.clear_cache()
