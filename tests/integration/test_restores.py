"""The fast ways of restoring: unfilled buffers, reading ahead, and fetching only what a worker lacks."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import mlx.core as mx
import mlx_lm
import numpy as np
import psutil
import pytest
from mlx_lm.models import cache as lm

import tiny
from caches import assert_hit, assert_same, feed, heavy, hybrid, noise, plain, prompt, to_ssd, windowed, with_state
from harness import MIB, python, until
from kvstore.ssd.volume import Volume
from kvstore_client import Unavailable
from kvstore_client.tensors import transfer
from kvstore_client.tensors.arrays import DTYPES, writable_bytes
from kvstore_client.tensors.unfilled import can_fill_in_place, is_left_unfilled, unfilled

POISON = 0xA5


@pytest.fixture
def poisoned(monkeypatch):
    """Every unfilled array holds stale bytes, whatever MLX's pool had. Lists their sizes."""
    monkeypatch.setattr("kvstore_client.tensors.unfilled._LEAST_BYTES", 1)
    sizes = []

    def stale(specs):
        arrays = unfilled(specs)
        for array in (array for array, spec in zip(arrays, specs, strict=True) if is_left_unfilled(spec)):
            writable_bytes(array)[:] = POISON
            sizes.append(array.nbytes)
        return arrays

    monkeypatch.setattr("kvstore_client.tensors.assembly.unfilled", stale)
    return sizes


@pytest.mark.parametrize("dtype", DTYPES.values(), ids=str)
def test_an_unfilled_array_has_its_shape_and_is_updated_in_place(dtype):
    with mx.stream(mx.cpu):  # Metal has no float64.
        (array,) = unfilled([((3, 1, 700_000), dtype)])
        assert (array.shape, array.dtype) == ((3, 1, 700_000), dtype)
        address = writable_bytes(array).ctypes.data
        array[:, :, 5:6] = mx.ones((3, 1, 1), dtype)
        mx.eval(array)
        assert writable_bytes(array).ctypes.data == address


def test_no_stale_byte_reaches_the_caller(store, poisoned):
    tokens = prompt(1100)
    cache = feed(
        [lm.KVCache(), lm.RotatingKVCache(300, 4), lm.ChunkedKVCache(512)],
        tokens,
        [1080] + [1] * 20,
        heads=8,
        width=128,
    )
    cache += [cache[0].to_quantized(64, 8), with_state(tokens, MIB)[0]]
    assert store.put(tokens, cache)
    hit = assert_hit(store, tokens, cache)
    assert len(poisoned) == 12
    for buffer in (hit.cache[0].keys, hit.cache[0].values, *hit.cache[3].keys, *hit.cache[3].values):
        assert buffer.shape[2] > 1100 and not np.array(buffer[:, :, 1100:].astype(mx.float32)).any()


def restarted_with(site, *seeds, model="model"):
    store = site.store(model)
    for seed in seeds:
        assert store.put(prompt(1024, seed), noise(1024))
    site.stop()
    site.start()


def ram_mib(site):
    return site.core.ram.usage().used_bytes / MIB


def await_reading_ahead(site):
    """RAM counts a record from when its slot is taken, which is before a get can find it there."""
    prefetcher = site.core.prefetcher
    until(lambda: not (prefetcher._prefetches or prefetcher._loading))


def test_opening_a_store_brings_its_latest_prompts_into_the_free_budget(in_process, monkeypatch):
    monkeypatch.setattr("kvstore.engine.prefetcher._DELAY_SECONDS", 1000)
    site = in_process(budget=16 * MIB)
    restarted_with(site, 7, model="other")
    restarted_with(site, *range(6))
    other = site.store("other")
    assert other.get(prompt(1024, 7)).tier == "ssd"
    monkeypatch.undo()
    store = site.store()
    until(lambda: ram_mib(site) == 16)
    await_reading_ahead(site)
    assert site.stats()["ram"]["evictions"] == 0
    for seed in (5, 4, 3):
        assert_hit(store, prompt(1024, seed), noise(1024), "ram")
    assert other.get(prompt(1024, 7)).tier == "ram"


def test_it_reads_ahead_a_conversations_latest_state_and_nothing_of_another_salt(in_process):
    site, tokens = in_process(), prompt(900)
    for salt in ("mine", "theirs"):
        for length in (300, 900):
            assert site.store().with_salt(salt).put(tokens[:length], with_state(tokens[:length], 4 * MIB))
    site.stop()
    site.start()
    store = site.client().for_id("model", salt="mine")
    until(lambda: ram_mib(site) > 4)
    await_reading_ahead(site)
    assert_hit(store, tokens, with_state(tokens, 4 * MIB), "ram")
    assert store.with_salt("theirs").get([*tokens, 0]).tier == "ssd"


def test_a_worker_maps_its_latest_prompt_before_it_asks_for_it(daemon):
    assert daemon.store().put(prompt(16384), noise(16384))
    daemon.restart()
    code = "import sys; from kvstore_client import Client; c = Client(sys.argv[1]); c.for_id('other'); print(); input()"
    with python(
        f"{code}; c.for_id('model'); input()", daemon.address, bufsize=1, env={"PYTHONUNBUFFERED": "1"}
    ) as worker:
        worker.stdout.readline()
        before = psutil.Process(worker.pid).memory_info().rss
        print(file=worker.stdin)
        until(lambda: psutil.Process(worker.pid).memory_info().rss > before + 56 * MIB)
        print(file=worker.stdin)
    assert daemon.stats()["gets"] == 0


@pytest.mark.parametrize("obstacle", ["pressure", "request"])
def test_it_gives_way_to_memory_pressure_and_to_requests(in_process, monkeypatch, obstacle):
    monkeypatch.setattr("kvstore.engine.prefetcher._DELAY_SECONDS", 0)
    pressure = threading.Event()
    site = in_process(under_pressure=pressure.is_set)
    restarted_with(site, 0)
    if obstacle == "pressure":
        pressure.set()
        until(lambda: site.stats()["ram"]["problem"])
        site.store()
        until(lambda: not site.core.prefetcher._prefetches)
        assert ram_mib(site) == 0
    else:
        with site.core.requests.serving():
            site.store()
            time.sleep(0.5)
            assert ram_mib(site) == 0
        until(lambda: ram_mib(site) == 4)


@pytest.fixture
def lending(in_process, monkeypatch):
    """A daemon that lends its files for any hit, and a list of the reads that it makes itself."""
    monkeypatch.setattr("kvstore.engine.sender._LARGE_HIT_BYTES", 1)
    monkeypatch.setattr("kvstore.engine.prefetcher._DELAY_SECONDS", 1000)
    reads, read = [], Volume.read
    monkeypatch.setattr(Volume, "read", lambda *args: (reads.append(1), read(*args))[1])
    return in_process(disk_budget=128 * MIB), reads


def mixed(tokens):
    """Compressed and raw frames, pieces of every size, a wrapped ring, and state."""
    layers = feed([lm.KVCache(), lm.RotatingKVCache(300, 4)], tokens, [len(tokens) - 20] + [1] * 20, heads=9, width=130)
    return [*layers, *with_state(tokens, 3 * MIB + 8)]


def test_a_client_reads_the_files_itself_and_keeps_none_open(lending):
    (site, reads), tokens = lending, prompt(45 * 256 + 1)
    store, cases = site.store(), [(tokens, mixed(tokens)), ([7], plain([7]))]
    for tokens, cache in cases:
        assert store.put(tokens, cache)
    to_ssd(site.client())
    assert len(list(site.dir.glob("volume-*.mdb"))) > 8  # More than one lease takes.
    for tokens, cache in cases:
        assert_hit(store, tokens, cache, "ssd")
    assert (reads, ram_mib(site)) == ([], 0)
    assert not [file for file in psutil.Process().open_files() if file.mode == "r" and "volume" in file.path]


def test_a_hit_is_part_in_ram_and_part_in_files_and_all_in_ram_afterwards(lending, monkeypatch):
    (site, _), tokens = lending, prompt(2000)
    store = site.store()
    store.put(tokens, heavy(tokens))
    to_ssd(site.client())
    site.store(shared_memory=False).get(tokens[:600])
    monkeypatch.setattr("kvstore.engine.prefetcher._DELAY_SECONDS", 0)
    assert_hit(store, tokens, heavy(tokens), "ssd")
    until(lambda: ram_mib(site) == 2000 / 256)
    await_reading_ahead(site)
    assert_hit(store, tokens, heavy(tokens), "ram")


def test_damage_that_a_client_meets_in_a_file_shortens_the_hit(lending, poisoned):
    (site, _), tokens = lending, prompt(768)
    store = site.store()
    store.put(tokens, noise(768))
    to_ssd(site.client())
    path = max(site.dir.glob("volume-*.mdb"), key=lambda path: path.stat().st_size)
    with open(path, "r+b") as file:
        file.seek(path.read_bytes().index(np.array(noise(768)[0].keys)[0, 0, 600].tobytes()))
        file.write(b"rot")
    hit = store.get(tokens)
    assert (hit.length, hit.reason.kind, site.stats()["damaged"]) == (512, "damaged", 1)
    assert_same(hit.cache, noise(768), 512)


def test_a_prompt_that_is_evicted_under_a_reader_is_still_read_whole(lending, monkeypatch):
    (site, _), tokens, read_files = lending, prompt(1024), transfer.read_files
    store = site.store()
    store.put(tokens, heavy(tokens))
    store.put([*tokens[:10], 0], heavy([*tokens[:10], 0]))
    to_ssd(site.client())

    def overwrite_first(*args):
        evicting.append(pool.submit(site.store().evict, tokens))  # It returns only once the reader is done.
        until(lambda: store.lookup(tokens).matched == 10)
        assert site.store("other").put(prompt(2048), noise(2048)) and site.flush()
        return read_files(*args)

    monkeypatch.setattr(transfer, "read_files", overwrite_first)
    evicting = []
    with ThreadPoolExecutor(1) as pool:
        assert_hit(store, tokens, heavy(tokens), "ssd")
    assert evicting[0].result().records


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {}),
        ("gemma3_text", {}),
        ("falcon_h1", {}),
        ("llama", {"kv_bits": 8, "kv_group_size": 32, "quantized_kv_start": 0}),
    ],
)
def test_a_worker_that_holds_part_of_a_hit_fetches_only_the_rest(daemon, monkeypatch, family, settings):
    model, tokens, starts = tiny.model(family), prompt(1400), []
    first, second = (daemon.client().for_model(model, **settings) for _ in range(2))
    steps = {"prefill_step_size": 256} if settings else {}  # A cache is quantized after its first step.

    def turn(store, length):
        return list(store.stream_generate(tiny.tokenizer(), tokens[:length], 4, **steps))

    turn(first, 800)
    turn(second, 1300)
    restore = transfer.restore

    def watched(*args):
        delivery = restore(*args)
        starts.extend(part.start for part in delivery.plan.parts if not (part.state or part.track))
        return delivery

    monkeypatch.setattr(transfer, "restore", watched)
    ours = turn(first, 1400)
    assert ours[0].cached_tokens >= 1296 and starts == [768, 1024, 1280]
    cold = list(mlx_lm.stream_generate(model, tiny.tokenizer(), tokens, 4, **settings, **steps))
    assert [reply.token for reply in ours] == [reply.token for reply in cold]
    assert mx.allclose(ours[0].logprobs, cold[0].logprobs, atol=0.05 if settings else 1e-3).item()


@pytest.mark.parametrize("family", ["gemma3_text", "falcon_h1"])
def test_an_unsent_checkpoint_does_not_follow_its_cache_into_another_history(daemon, monkeypatch, family):
    model, tokens = tiny.model(family), prompt(1000)
    first, second, third = (daemon.client().for_model(model) for _ in range(3))

    def turn(store, asked):
        return list(store.stream_generate(tiny.tokenizer(), asked, 4))

    with monkeypatch.context() as patch:
        patch.setattr(transfer, "save", Mock(side_effect=Unavailable("it is away")))
        turn(first, [*tokens[:300], 1, 2, 1, 2])
    turn(second, tokens[:900])
    turn(first, tokens)
    asked = [*tokens[:308], 1]
    cold = next(mlx_lm.stream_generate(model, tiny.tokenizer(), asked, 1))
    assert mx.allclose(turn(third, asked)[0].logprobs, cold.logprobs, atol=1e-3).item()


def test_a_float_cache_does_not_have_a_quantized_hit_fetched_twice(daemon, monkeypatch):
    settings, tokens = {"kv_bits": 8, "kv_group_size": 32, "quantized_kv_start": 600}, prompt(1400)
    first, second = (daemon.client().for_model(tiny.model("llama"), **settings) for _ in range(2))
    list(first.stream_generate(tiny.tokenizer(), tokens[:400], 4))
    list(second.stream_generate(tiny.tokenizer(), tokens[:1300], 4))
    monkeypatch.setattr(transfer, "restore", restore := Mock(wraps=transfer.restore))
    assert next(first.stream_generate(tiny.tokenizer(), tokens, 1)).cached_tokens >= 1296
    assert restore.call_count == 1


def test_while_a_read_of_its_own_is_stuck_a_client_lets_the_daemon_read(lending, monkeypatch):
    (site, _), tokens, go_on = lending, prompt(700), threading.Event()
    store = site.store()
    store.put(tokens, heavy(tokens))
    monkeypatch.setattr("kvstore_client.tensors.from_files._STALL_SECONDS", 0.2)
    monkeypatch.setattr("os.preadv", stuck := Mock(side_effect=lambda *args: go_on.wait()))
    try:
        for _ in range(3):
            to_ssd(site.client())
            assert_hit(store, tokens, heavy(tokens), "ssd")
        assert stuck.call_count == 3  # The first get's three blocks.
    finally:
        go_on.set()


def _writes_go_astray(array):
    return np.zeros(array.nbytes, np.uint8)


def _writes_are_refused(array):
    raise BufferError("not on this device")


@pytest.mark.parametrize("fault", [_writes_go_astray, _writes_are_refused])
def test_a_device_whose_arrays_cannot_be_filled_in_place_gets_exact_hits(client, monkeypatch, caplog, fault):
    def on_that_device(array):
        return array if isinstance(array, np.ndarray) else fault(array)

    for module in ("unfilled", "assembly"):
        monkeypatch.setattr(f"kvstore_client.tensors.{module}.writable_bytes", on_that_device)
    can_fill_in_place.cache_clear()
    try:
        tokens = prompt(600)
        for make in (plain, windowed, hybrid, lambda tokens: [layer.to_quantized(32, 4) for layer in plain(tokens)]):
            store = client.for_id(make.__name__)
            store.put(tokens, make(tokens))
            assert_hit(store, tokens, make(tokens))
        assert caplog.text.count("cannot be filled in place") == 1
    finally:
        can_fill_in_place.cache_clear()
