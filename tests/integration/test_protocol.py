"""The daemon as another language's client meets it, with malformed requests and records."""

import contextlib
import dataclasses
import json
import shutil
import subprocess
import threading

import grpc
import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mlx_lm.models import cache as lm

from caches import assert_hit, feed, plain, prompt, reach
from harness import TESTS
from kvstore.format import payload
from kvstore.format.records import Chain, Kind, seal
from kvstore.ssd.volume import Placed
from kvstore.v1 import kvstore_pb2 as pb
from kvstore.v1 import kvstore_pb2_grpc as rpc
from kvstore.wire import limits
from kvstore.wire.errors import Damage
from kvstore_client import Client
from kvstore_client.tensors.snapshot import Description

MODEL = pb.Model(id="model")
INVALID = grpc.StatusCode.INVALID_ARGUMENT


@pytest.fixture
def stub(common_daemon):
    with grpc.insecure_channel(common_daemon.address) as channel:
        yield rpc.KVStoreStub(channel)
    assert common_daemon.check() == []


def ids(count):
    return np.arange(count, dtype="<i8").tobytes()


def layer(**changes):
    tensor = pb.RowTensor(name="keys", dtype=pb.FLOAT16, outer=[1, 2], inner=[4])
    return pb.Layer(**{"kind": "KVCache", "rows": [tensor]} | changes)


def start(layers=None, windows=(), **changes):
    layout = pb.Layout(layers=[layer()] if layers is None else layers, windows=windows)
    return pb.PutRequest(start=pb.PutStart(**{"model": MODEL, "tokens": ids(10), "layout": layout} | changes))


def piece(size=160, **changes):
    return pb.PutRequest(piece=pb.Piece(data=bytes(size), **changes))


def tensor(**changes):
    return [layer(rows=[pb.RowTensor(**{"dtype": pb.FLOAT32, "outer": [1], "inner": [1]} | changes)])]


def state(*shape):
    return pb.Checkpoint(layers=[pb.LayerState(arrays=[pb.StateTensor(dtype=pb.FLOAT32, shape=shape)])])


MALFORMED_PUTS = {
    "expected 'start'": [piece()],
    "the end of the stream": [start()],
    "id is empty": [start(model=pb.Model())],
    "characters in the model's salt": [start(model=pb.Model(id="m", salt="s" * 5000))],
    "64-bit": [start(tokens=b"12345")],
    "no tokens": [start(tokens=b"")],
    "4194305 tokens": [start(tokens=bytes(8 * (limits.MAX_TOKENS + 1)))],
    "no layers": [start([])],
    "8193 layers": [start([layer()] * 8193)],
    "nesting": [start([layer(num_children=1)] * 9 + [layer()])],
    "more children": [start([layer(num_children=2), layer()])],
    "no window": [start([layer(track=1)])],
    "cannot keep": [start(windows=[pb.Window(size=4, keep=4)])],
    "first rows": [start([layer(track=1)], [pb.Window(size=4)])],
    "starts at row 11": [start([layer(track=1)], [pb.Window(size=4)], checkpoint=pb.Checkpoint(first_rows=[11]))],
    "unknown dtype": [start(tensor(dtype=99))],
    "dimensions": [start(tensor(inner=[1] * 9))],
    "one block": [start(tensor(inner=[2**30]))],
    "bytes of state": [start(checkpoint=state(2**30, 2**30))],
    "checkpoint has 0 layers": [start([layer(stateful=True)])],
    "got part 1": [start(), piece(part=1)],
    "from byte 80": [start(), piece(80), piece(80)],
    "161 were sent": [start(), piece(161)],
    "this one 0": [start(), piece(0)],
    "checksum": [start(), piece(xxh3=1)],
    "expected 'piece'": [start(session=b"made up"), pb.PutRequest(copied=True)],
}


def test_malformed_puts_name_the_cause_and_store_nothing(stub):
    for message, requests in MALFORMED_PUTS.items():
        with pytest.raises(grpc.RpcError) as caught:
            list(stub.Put(iter(requests)))
        assert (caught.value.code(), message in caught.value.details()) == (INVALID, True), message
        assert stub.Lookup(pb.Query(model=MODEL, tokens=ids(10))).matched == 0
    assert list(stub.Put(iter([start(), piece(100), piece(60, offset=100)])))[-1].result.length == 10
    assert stub.Lookup(pb.Query(model=MODEL, tokens=ids(10))).matched == 10
    stub.Evict(pb.EvictRequest(everything=True))


def test_the_stated_limits_are_allowed(stub):
    model = pb.Model(id="large")
    assert stub.Lookup(pb.Query(model=model, tokens=ids(limits.MAX_TOKENS))).matched == 0
    requests = [start([layer()] * limits.MAX_LAYERS, model=model), piece(160 * limits.MAX_LAYERS)]
    assert list(stub.Put(iter(requests)))[-1].result.length == 10
    with pytest.raises(grpc.RpcError) as caught:
        stub.Lookup(pb.Query(model=model, tokens=bytes(limits.MAX_MESSAGE_BYTES)))
    assert caught.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED


def test_four_million_tokens_go_in_and_out(daemon):
    store, tokens = daemon.store(timeout=30), np.arange(limits.MAX_TOKENS)
    cache = plain(tokens, layers=1, heads=1, width=1)
    assert store.put(tokens, cache)
    assert_hit(store, tokens, cache)


def test_calls_past_the_limit_are_refused_quickly(daemon):
    with grpc.insecure_channel(daemon.address) as channel:
        stub, release = rpc.KVStoreStub(channel), threading.Event()

        def silent():
            release.wait()
            yield from ()

        calls = [stub.Get(silent()) for _ in range(limits.MAX_CALLS + 8)]
        try:
            assert calls[-1].code() == grpc.StatusCode.RESOURCE_EXHAUSTED
        finally:
            release.set()
        assert {call.code() for call in calls} == {INVALID, grpc.StatusCode.RESOURCE_EXHAUSTED}


VALID = {
    "Put": start(
        [layer(track=1, stateful=True)], [pb.Window(size=4)], checkpoint=pb.Checkpoint(layers=[{}], first_rows=[6])
    ),
    "Get": pb.GetRequest(start=pb.GetStart(query=pb.Query(model=MODEL, tokens=ids(10), max_length=9, min_length=1))),
    "Lookup": pb.Query(model=MODEL, tokens=ids(10), layout=start().start.layout, kinds=["KVCache"], min_length=2),
    "Evict": pb.EvictRequest(target=pb.Target(model=MODEL, tokens=ids(3)), idle_seconds=0),
    "Pin": pb.PinRequest(target=pb.Target(model=MODEL, tokens=ids(10)), seconds=1),
    "ReadTokens": pb.ReadTokensRequest(name="model"),
    "List": pb.ListRequest(name="model"),
}


@settings(max_examples=500)
@given(
    verb=st.sampled_from(list(VALID)),
    edits=st.lists(st.tuples(st.integers(0, 200), st.integers(0, 255)), max_size=3),
    suffix=st.binary(max_size=12),
)
def test_mangled_requests_get_an_answer_or_a_clear_error(common_daemon, verb, edits, suffix):
    wire = bytearray(VALID[verb].SerializeToString())
    for offset, byte in edits:
        wire[offset % len(wire)] = byte
    requests = [bytes(wire) + suffix] + [piece(64).SerializeToString()] * (verb == "Put")
    with grpc.insecure_channel(common_daemon.address) as channel:
        call = channel.stream_stream(f"/kvstore.v1.KVStore/{verb}")(iter(requests), timeout=30)
        try:
            assert list(call)
        except grpc.RpcError as error:
            assert error.code() == INVALID


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-3, 2**40) | st.binary(max_size=40) | st.text(max_size=3),
    st.lists,
    max_leaves=4,
)


@settings(max_examples=300)
@given(field=st.integers(0, 10), value=VALUES)
def test_a_malformed_record_is_damage_or_consistent(field, value):
    chain = Chain.new(MODEL, start().start.layout)
    record = chain.rows(chain.root.key, ids(10), 0, 0, 10)
    fields = record.fields()
    fields[field] = value
    try:
        parsed = Placed.unpack(record.key, seal(record.key, fields, 1, 0)).record
    except Damage:
        return
    assert (parsed.key, parsed.parent, parsed.tokens, parsed.end) == (record.key, record.parent, record.tokens, 10)
    assert parsed.size == 160 or not chain.is_sound(parsed)


@settings(max_examples=150)
@given(
    size=st.sampled_from([1, 4097, 50_000, (1 << 20) + 6000]), at=st.floats(0, 1, exclude_max=True), cut=st.booleans()
)
def test_no_change_to_a_stored_payload_goes_unnoticed(size, at, cut):
    raw = (np.random.default_rng(0).integers(0, 1024, size // 2 + 1).astype("<u2")).view(np.uint8)[:size]

    def chunks(data):
        return [data[offset : offset + limits.CHUNK_BYTES] for offset in range(0, size, limits.CHUNK_BYTES)]

    stored, back = np.concatenate(list(payload.encode(b"key", chunks(raw)))), np.empty(size, np.uint8)
    payload.decode(b"key", payload.Reader(np.array_split(stored, 3)), chunks(back))
    assert np.array_equal(back, raw)
    assert (len(stored) < size) == (size >= 50_000)
    with pytest.raises(Damage):
        payload.verify(b"another key", [stored], size)
    stored[int(at * len(stored))] ^= 1 - cut
    with pytest.raises(Damage):
        payload.verify(b"key", [stored[: int(at * len(stored))] if cut else stored], size)


@pytest.mark.parametrize("change", [{"size": 1024}, {"end": 300, "start": 256}])
def test_a_record_whose_sizes_disagree_is_never_restored(in_process, change):
    site, tokens = in_process(disk_budget=0), prompt(280)
    store = site.store()
    store.put(tokens, plain(tokens))
    (entry,) = [e for e in site.core.ram.entries() if (e.record.kind, e.record.end) == (Kind.BLOCK, 280)]
    original, entry.record = entry.record, dataclasses.replace(entry.record, **change)
    assert (reach(store, tokens), store.get(tokens).reason.kind) == (256, "damaged")
    entry.record = original
    assert reach(store, tokens) == 280


@pytest.mark.parametrize("scalars", [{"_idx": 33}, {"_idx": -1}])
def test_a_ring_with_impossible_scalars_is_never_restored(stub, common_daemon, scalars):
    tokens, name = prompt(100), str(scalars)
    store = common_daemon.store(name)
    early = feed([lm.RotatingKVCache(32)], tokens[:20])
    store.put(tokens[:20], early)
    description = Description(feed([lm.RotatingKVCache(32)], tokens, [99, 1]), 100)
    description.checkpoint.layers[0].scalars.update(scalars)
    request = pb.PutStart(
        model=pb.Model(id=name),
        tokens=np.array(tokens, "<i8").tobytes(),
        layout=description.layout,
        checkpoint=description.checkpoint,
    )
    assert list(stub.Put(iter([pb.PutRequest(start=request), piece(32 * 512)])))[-1].result.length == 100
    hit = store.get([*tokens, 1])
    assert (hit.length, hit.reason.kind) == (20, "damaged")


@pytest.mark.skipif(not shutil.which("grpcurl"), reason="grpcurl is not installed")
def test_grpcurl_works_through_reflection(daemon):
    daemon.store().put([1, 2], plain([1, 2]))
    command = ["grpcurl", "-plaintext", "-d", '{"name": "model"}', daemon.address, "kvstore.v1.KVStore/List"]
    assert json.loads(subprocess.check_output(command))["prompts"][0]["tokens"] == 2


NODE = TESTS.parent / "examples" / "node"


@pytest.mark.skipif(not (NODE / "node_modules").exists(), reason="run `npm ci` in examples/node")
def test_the_node_client_shares_wrapped_rings_with_python(daemon):
    def node(*arguments):
        return json.loads(subprocess.check_output(["node", NODE / "ring.mjs", daemon.address, *arguments]))

    def ring(tokens):
        """The example's rows: each value is 100 * token + 10 * head + column, negated in `values`."""
        cache = lm.RotatingKVCache(8, keep=2)
        for token in tokens:
            keys = mx.array([[[[100.0 * token + 10 * head + column for column in range(4)]] for head in range(2)]])
            cache.update_and_fetch(keys, -keys)
        return cache

    store, theirs, ours = daemon.store("node-example"), prompt(261, 1), prompt(270, 2)
    assert node("put", json.dumps(theirs))["length"] == 261
    assert_hit(store, theirs, [ring(theirs)])
    expected = ring(ours)
    store.put(ours, [expected])
    assert node("get", json.dumps(ours)) == {
        "offset": 270,
        "idx": expected._idx,
        "keys": expected.keys.flatten().tolist(),
        "values": expected.values.flatten().tolist(),
    }


def test_keys_and_frames_are_those_of_format_1():
    """A change here makes every stored record unreachable, and needs a new format and a migration."""
    chain = Chain.new(MODEL, start().start.layout)
    block = chain.rows(chain.root.key, ids(10), 0, 0, 10)
    checkpoint = chain.checkpoint(chain.root.key, ids(10), 10, pb.Checkpoint())
    keys = [record.key.hex()[:16] for record in (chain.root, block, checkpoint)]
    assert keys == ["5933564e8b4a793f", "4145162b63b62f55", "56811145de36e458"]
    assert block.path[18:28].hex() == "04ec6063c5926f99b7c5"
    frame = np.concatenate(list(payload.encode(block.key, [np.arange(4, dtype=np.uint8)])))
    assert frame.tobytes().hex() == "00000000e68a06337455d1b700010203"


def test_connections_past_the_limit_are_closed(daemon):
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(Client(daemon.address)) for _ in range(limits.MAX_CONNECTIONS + 2)]
        # A client waits, since the fixture's own connection may still count, and a busy daemon answers late.
        assert all(client.wait_ready(30) for client in clients[: limits.MAX_CONNECTIONS])
        assert not any(client.wait_ready(0) for client in clients[limits.MAX_CONNECTIONS :])
    assert daemon.client().wait_ready(10)
