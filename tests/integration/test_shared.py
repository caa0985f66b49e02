"""The shared tier, against a real SeaweedFS."""

import json
import os
import signal
import threading
import time

import mlx_lm
import pytest
from mlx_lm.models import cache as lm

import tiny
from caches import assert_hit, assert_same, feed, heavy, hybrid, plain, prompt, quantized, reach, windowed
from harness import MIB, until
from kvstore.engine.tiers import LocalTiers
from kvstore.format.records import Kind
from kvstore.format.totals import ChangedChains
from kvstore.matching.ghosts import Ghosts
from kvstore.matching.planner import Search, ValidatedQuery
from kvstore.ram.tier import RamTier
from kvstore.retention.pins import Pins
from kvstore.shared import names
from kvstore.shared.bucket import Bucket, service_config
from kvstore.shared.objects import PAYLOAD_PIECE_BYTES, Objects
from kvstore.shared.tier import SharedTier
from kvstore.v1 import kvstore_pb2 as pb
from kvstore_client.tensors import transfer
from kvstore_client.tokens import as_tokens
from team import ENCRYPTED_AND_PLAIN, ONE_SEAWEED, await_next_second

pytestmark = ONE_SEAWEED


def wrapped(tokens):
    return feed([lm.RotatingKVCache(300, 4), lm.ArraysCache(2)], tokens, [len(tokens) - 20] + [1] * 20)


@ENCRYPTED_AND_PLAIN
def test_another_daemon_restores_every_layout_exactly_and_keeps_a_copy(team):
    tokens, first = prompt(1100), team.join()
    makers = {make.__name__: make for make in (plain, quantized, windowed, hybrid, wrapped)}
    for name, make in makers.items():
        first.store(name).put(tokens, make(tokens))
    assert first.flush()
    second = team.join()
    for name, make in makers.items():
        assert_hit(second.store(name), tokens, make(tokens), "shared")
    assert second.stats()["shared"]["tokens_served"] == 5 * 1100
    second.restart()
    for name, make in makers.items():
        assert_hit(second.store(name), tokens, make(tokens), "ssd")


@ENCRYPTED_AND_PLAIN
def test_the_longest_usable_prefix_is_found(team):
    tokens = prompt(9000)
    first = team.upload(tokens[:700], lambda held: windowed(held, size=300))
    first.store().put(tokens[:450], windowed(tokens[:450], size=300))  # With the other, it covers 255 to 555.
    for length in (300, 8990):
        first.store("hybrid").put(tokens[:length], hybrid(tokens[:length]))
    first.store("plain").put(tokens[:700], plain(tokens[:700]))
    first.client().for_id("salted", salt="a").put(tokens[:700], plain(tokens[:700]))
    assert first.flush()
    second = team.join()
    assert reach(second.store("hybrid"), [*tokens[:8900], 0], hybrid) == 300
    assert reach(second.store("hybrid"), tokens, hybrid) == 8990
    assert [reach(second.store("plain"), [*tokens[:n], 0]) for n in (3, 300, 601)] == [3, 300, 601]
    assert second.store().get([*tokens[:555], 0]).length == 555
    salted = [second.client().for_id("salted", salt=salt) for salt in ("b", None, "a")]
    assert [reach(store, tokens) for store in salted] == [0, 0, 700]


def test_round_trips_grow_like_the_logarithm_and_listings_span_pages(team, monkeypatch):
    def narrow(tokens):
        return feed([lm.ArraysCache(2), lm.KVCache()], tokens, heads=1, width=1)

    tokens = prompt(1100 * 256)
    team.upload(tokens, narrow, [777])
    assert len(list(Bucket(team.url).listing(names.ENCRYPTED_TOP))) == len(team.objects()) > 1100
    requests = []
    for verb in ("modified", "listing", "read"):
        method = getattr(Bucket, verb)
        monkeypatch.setattr(Bucket, verb, lambda *args, method=method: requests.append(1) or method(*args))
    counts = []
    for blocks in (11, 1090):
        tier = SharedTier(team.config, LocalTiers(RamTier(MIB, Pins(), ChangedChains(), Ghosts())))
        tier.start()
        requests.clear()
        asked = as_tokens(tokens[: blocks * 256] + [0] * blocks * 50)
        found = tier.discover(ValidatedQuery(pb.Query(model=pb.Model(id="model"), tokens=asked.tobytes())))
        tier.close()
        assert (
            Search(found.tree, ValidatedQuery(pb.Query(model=pb.Model(id="model"), tokens=asked.tobytes()))).length
            == 777
        )
        counts.append(len(requests))
    assert counts[1] <= 3 * counts[0] <= 60


@ENCRYPTED_AND_PLAIN
def test_a_cache_larger_than_the_ram_budget_passes_through(team):
    tokens = prompt(24 * 256)
    first = team.join("--budget", "8M")
    assert first.store().put(tokens, heavy(tokens))
    big = plain(tokens[:300], heads=32, width=128)  # Its first block goes up in several parts.
    second = team.upload(tokens[:300], lambda _: big)
    assert first.flush()
    assert_hit(team.join("--budget", "8M").store(), tokens, heavy(tokens), "shared")
    assert second.stats()["shared"]["bytes_uploaded"] > 4 * MIB


@pytest.mark.parametrize("damage", ["missing", "cut", "flipped", "empty"])
@ENCRYPTED_AND_PLAIN
def test_a_bad_object_shortens_the_hit_and_a_put_replaces_it(team, damage):
    tokens = prompt(1500)
    team.upload(tokens, hybrid, [400])
    path = team.objects(Kind.BLOCK)[3].path
    data = bytearray(team.read(path))
    data[-100] ^= 1
    if damage == "missing":
        team.raw.delete(path)
    else:
        team.raw.put(path, bytes({"cut": data[:5000], "flipped": data, "empty": b""}[damage]))
    second = team.join()
    assert reach(second.store(), tokens, hybrid) == 400
    second.store().put(tokens, hybrid(tokens))
    assert second.flush()
    assert_hit(team.join().store(), tokens, hybrid(tokens), "shared")


def test_two_daemons_upload_the_same_keys_at_once(team, monkeypatch):
    tokens, sites, write = prompt(500), [team.join_in_process(), team.join_in_process()], Objects.write
    meetings = {}

    def in_step(objects, path, *rest):
        meetings.setdefault(path, threading.Barrier(2)).wait(20)
        return write(objects, path, *rest)

    monkeypatch.setattr(Objects, "write", in_step)
    for site in sites:
        site.store().put(tokens, heavy(tokens))
    assert all(site.flush() for site in sites)
    assert len(meetings) == 4 and not any(meeting.broken for meeting in meetings.values())
    assert_hit(team.join().store(), tokens, heavy(tokens), "shared")


def test_every_flush_is_false_until_the_bucket_has_the_put(team, monkeypatch):
    tokens, site = prompt(700), team.join_in_process()
    with monkeypatch.context() as patch:
        patch.setattr(Objects, "write", lambda *args: 1 / 0)
        site.store().put(tokens, plain(tokens))
        assert [site.flush() for _ in range(3)] == [False] * 3
    assert site.flush()
    assert_hit(team.join().store(), tokens, plain(tokens), "shared")


def test_a_put_after_a_trim_is_uploaded_whole(team):
    tokens = prompt(1100)
    first = team.upload(tokens[:900])
    assert first.cli("trim", team.url, "--max-size", "0").returncode == 0
    first.store().put(tokens, plain(tokens))
    assert first.flush()
    assert_hit(team.join().store(), tokens, plain(tokens), "shared")


def test_objects_can_be_deleted_one_by_one(team, monkeypatch):
    """As on Google Cloud Storage."""
    google = service_config("https://storage.googleapis.com")
    assert google["disable_bulk_delete"] and not service_config("https://notgoogleapis.com")["disable_bulk_delete"]
    monkeypatch.setattr("kvstore.shared.bucket.service_config", lambda endpoint: google | {"endpoint": endpoint})
    team.upload(prompt(700))
    assert team.join_in_process().store().evict(shared=True).shared_objects == 5
    assert team.objects() == []


def test_a_checkpoint_is_uploaded_after_its_rows(team, monkeypatch):
    order, write, mark = [], Objects.write, Objects.write_mark
    monkeypatch.setattr(Objects, "write", lambda *args: (write(*args), order.append(args[2].kind))[0])
    monkeypatch.setattr(Objects, "write_mark", lambda *args: (mark(*args), order.append("mark"))[0])
    site = team.join_in_process()
    site.store().put(prompt(3000), windowed(prompt(3000), size=3000))
    assert site.flush()
    assert order[-2:] == [Kind.CHECKPOINT, "mark"]
    assert (order.count(Kind.BLOCK), order.count(Kind.WINDOW)) == (12, 12)


@pytest.mark.parametrize("how", ["paused", "killed"])
def test_losing_the_bucket_midway_breaks_nothing_and_uploads_resume(team, weed, monkeypatch, how):
    model, tokenizer, tokens, later = tiny.model("llama"), tiny.tokenizer(), prompt(60), prompt(700, 1)
    large = prompt(60 * 256)
    team.upload(large, heavy)
    second = team.join("--budget", "8M")
    copy, stops = (
        transfer.copy,
        [lambda: weed.gateway.send_signal(signal.SIGSTOP) if how == "paused" else weed.kill_gateway()],
    )
    try:
        with monkeypatch.context() as patch:
            patch.setattr(transfer, "copy", lambda *args, **kwargs: (stops and stops.pop()(), copy(*args, **kwargs)))
            assert 0 < reach(second.store(), large, heavy) < len(large)
        store = second.client().for_model(model)
        reply = [response.token for response in store.stream_generate(tokenizer, tokens, 4)]
        assert reply == [response.token for response in mlx_lm.stream_generate(model, tokenizer, tokens, 4)]
        assert second.store().put(later, plain(later))
        assert not second.flush()
        shared = second.stats()["shared"]
        assert (bool(shared["problem"]), shared["pending_uploads"]) == (True, 3)
    finally:
        weed.gateway.send_signal(signal.SIGCONT) if how == "paused" else weed.start_gateway()
    until(lambda: not second.stats()["shared"]["pending_uploads"], 90)
    assert_hit(team.join().store(), later, plain(later), "shared")
    assert second.log.count("the shared tier is away") == 1


@pytest.mark.parametrize("slow_step", ["listing", "read"])
def test_a_slow_bucket_is_a_miss_and_is_rested(team, monkeypatch, slow_step):
    tokens, go_on, step, calls = prompt(300), threading.Event(), getattr(Bucket, slow_step), []
    team.upload(tokens)

    def slowly(bucket, path, *rest):
        calls.append(path)
        if rest in ((), (PAYLOAD_PIECE_BYTES,)):  # Any listing; and reads of payloads, not of headers.
            go_on.wait()
        return step(bucket, path, *rest)

    site = team.join_in_process()
    monkeypatch.setattr(Bucket, slow_step, slowly)
    if slow_step == "listing":
        monkeypatch.setattr("kvstore.shared.tier._LOOKUP_SECONDS", 0.3)
    monkeypatch.setattr("kvstore.engine.steps.PATIENCE_SECONDS", 0.5)
    monkeypatch.setattr("kvstore.shared.connection._FIRST_PAUSE_SECONDS", 30)
    try:
        assert reach(site.store(), tokens) == 0
        asked = len(calls)
        assert (reach(site.store(), tokens), len(calls)) == (0, asked)
        assert site.stats()["shared"]["problem"]
    finally:
        go_on.set()


@pytest.mark.parametrize(("team", "whole_model"), [(None, False), (None, True), ("none", False)], indirect=["team"])
def test_what_was_evicted_here_does_not_return(team, whole_model):
    tokens = prompt(700)
    first = team.upload(tokens)
    assert first.store().evict(None if whole_model else tokens).shared_objects is None
    first.restart()
    assert reach(first.store(), tokens) == 0
    assert reach(team.join().store(), tokens) == 700
    await_next_second()
    first.store().put(tokens, plain(tokens))
    assert first.flush()
    first.resize(disk_budget_bytes=0)
    first.evict(pb.EvictRequest(everything=True, ram_only=True))
    assert_hit(first.store(), tokens, plain(tokens), "shared")


@ENCRYPTED_AND_PLAIN
def test_evicting_from_the_shared_tier_spares_what_others_need(team):
    mine = prompt(1100)
    theirs = mine[:600] + prompt(300, 1)
    first, _ = team.upload(mine, hybrid), team.upload(theirs, hybrid)
    assert first.store().evict(mine, shared=True).shared_objects == 5
    third = team.join()
    assert third.store().lookup(mine).matched == 600
    assert_same(third.store().get([*theirs, 0]).cache, hybrid(theirs))
    assert "left alone" in third.cli("evict", "model").stdout
    assert "objects from the shared tier" in third.cli("evict", "--all", "--shared", "--yes").stdout
    assert team.objects() == []


@ENCRYPTED_AND_PLAIN
def test_a_tenant_leaves_the_bucket_or_the_models_that_it_may_still_have_there_are_named(team):
    first, tokens = team.join(), prompt(300)
    first.client().for_id("model", salt="a").put(tokens, plain(tokens))
    assert first.flush()
    assert "cannot be told apart" in team.join().cli("evict", "--salt", "a", "--shared").stderr
    first.cli("evict", "--salt", "a")
    assert team.objects()
    done = first.cli("evict", "--salt", "a", "--shared")
    assert (done.returncode, team.objects()) == (0, []), done.stderr


@ENCRYPTED_AND_PLAIN
def test_trim_takes_tails_first_and_nothing_foreign(team, tmp_path):
    keyless = {"KVSTORE_CONFIG": os.devnull, "XDG_CONFIG_HOME": str(tmp_path)}
    old = prompt(1024)
    fresh = old[:512] + prompt(512, 1)
    first = team.upload(old, heavy)
    foreign = ["notes.txt", "e1/notes.txt", "v1/notes.txt"]
    for path in foreign:
        team.raw.put(path, b"not ours")
    await_next_second()
    first.store().put(fresh, heavy(fresh))
    assert first.flush()
    uploaded = time.time()

    def trim(*flags):
        """It runs as a user who has no key."""
        return json.loads(first.cli("trim", team.url, "--json", *flags, env=os.environ | keyless).stdout)

    everything = trim("--older-than", "1h")
    assert everything["objects"] == 0
    assert trim("--max-size", "0", "--dry-run")["bytes"] == everything["kept_bytes"]
    assert trim("--max-size", everything["kept_bytes"] * 0.7)["objects"] == 3
    second = team.join().store()
    assert [reach(second, tokens, heavy) for tokens in (old, fresh)] == [512, 1024]
    time.sleep(max(uploaded + 1.1 - time.time(), 0))
    assert trim("--older-than", "1s")["kept_objects"] == 0
    assert set(team.paths()) - {names.KEY_ID} == set(foreign)


def test_wrong_credentials_are_a_miss_and_stay_secret(team):
    daemon = team.join(AWS_SECRET_ACCESS_KEY="wrong-secret")
    assert daemon.store().get(prompt(300)).reason.kind == "nothing_stored"
    problem = daemon.stats()["shared"]["problem"]
    assert problem
    assert not any(secret in problem + daemon.log for secret in ("wrong-secret", "test-access-key"))


def test_the_part_of_a_put_that_was_stored_is_uploaded(team):
    daemon, tokens = team.join("--disk-budget", "0", "--budget", "8M"), prompt(4096)
    saved = daemon.store().put(tokens, heavy(tokens))
    assert 0 < saved.length < 4096 and daemon.flush()
    assert reach(team.join().store(), tokens, heavy) == saved.length


def test_uploads_that_failed_a_flush_are_still_owed_after_a_kill(team, weed):
    tokens = prompt(700)
    daemon = team.join(AWS_SECRET_ACCESS_KEY="wrong-secret")
    assert daemon.store().put(tokens, plain(tokens)) and not daemon.flush()
    daemon.kill()
    daemon.env = weed.env
    assert daemon.start().flush()
    assert_hit(team.join().store(), tokens, plain(tokens), "shared")
