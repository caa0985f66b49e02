"""What stays in a full tier, what a miss then says, and quotas."""

import json

import pytest

import tiny
from caches import noise, prompt, to_ssd, with_state
from harness import MIB
from kvstore_client.insight.misses import explained_misses
from traces import Filler

TIERS = {"ram": ("--budget", "24M", "--disk-budget", "0"), "ssd": ("--budget", "4M", "--disk-budget", "32M")}
CACHE = noise(512)  # 2 MiB.


def scan(store, seeds):
    for seed in seeds:
        assert store.put(prompt(512, seed), CACHE)


def has(store, seed):
    return store.lookup(prompt(512, seed)).longest == 512


@pytest.mark.parametrize("tier", TIERS)
def test_a_scan_pushes_out_only_itself_and_a_miss_says_what_went(start_daemon, tier):
    daemon = start_daemon(*TIERS[tier])
    store = daemon.store()
    scan(store, range(5))
    assert all(store.get(prompt(512, seed)) for seed in range(5))
    scan(store, range(100, 160))
    if tier == "ssd":
        daemon.restart()
    assert [has(store, seed) for seed in (*range(5), 100, 159)] == [True] * 5 + [False, True]
    assert [store.get(prompt(512, seed)).reason.kind for seed in (100, 200)] == ["evicted", "diverged"]
    assert daemon.stats()["misses"]["evicted"] == 1
    store.get([*prompt(512, 101), *prompt(900)])
    assert [(row["kind"], row["tokens_lost"]) for row in explained_misses(daemon.client(), 9)] == [("evicted", 1024)]


def test_a_scan_leaves_a_prompt_in_ram_that_is_in_use(start_daemon):
    store = start_daemon("--budget", "24M").store()
    scan(store, [0])
    store.get(prompt(512))
    scan(store, range(100, 160))
    assert store.get(prompt(512)).tier == "ram"


@pytest.mark.parametrize("tier", TIERS)
def test_prompts_that_are_finished_with_do_not_squat(start_daemon, tier):
    store = start_daemon(*TIERS[tier]).store()
    for seed in range(12):
        scan(store, [seed])
        assert all(store.get(prompt(512, seed)) for _ in range(5))
    for _ in range(2):  # More than fits beside them, and each is asked for only after all the others.
        scan(store, (seed for seed in range(100, 109) if store.get(prompt(512, seed)).length < 511))
    assert all(has(store, seed) for seed in range(100, 109))


def test_a_conversation_that_lives_in_its_worker_counts_as_in_use(start_daemon):
    daemon = start_daemon(*TIERS["ssd"])
    store, history = daemon.client().for_model(Filler((1024, 0, 0, 0))), []
    for seed in range(3):
        history += prompt(1000, seed)
        history += [response.token for response in store.stream_generate(tiny.tokenizer(), history, 4)]
    assert daemon.flush()
    scan(daemon.store(), range(100, 160))
    assert store.lookup(history).longest == len(history)


def test_a_miss_says_evicted_when_the_whole_model_or_only_a_checkpoint_went(start_daemon):
    daemon, tokens = start_daemon(*TIERS["ram"]), prompt(700)
    gone, hybrid = daemon.store("gone"), daemon.store("hybrid")
    scan(gone, [0])
    for length in (300, 700):
        assert hybrid.put(tokens[:length], with_state(tokens[:length], MIB))
    assert hybrid.get(tokens, allow_full=True)
    scan(daemon.store(), range(100, 130))
    assert [gone.get(prompt(512, seed)).reason.kind for seed in (0, 1)] == ["evicted", "nothing_stored"]
    assert hybrid.get([*tokens[:400], 0]).reason.kind == "evicted"


@pytest.mark.parametrize("disk_budget", ["0", "1G"])
def test_a_quota_caps_one_model_under_every_salt_and_lasts(start_daemon, disk_budget):
    daemon = start_daemon("--disk-budget", disk_budget)
    capped, other = daemon.store("capped"), daemon.store("other")

    def sizes():
        daemon.flush()
        return {model["name"]: model["bytes"] for model in daemon.stats()["models"]}

    scan(other, range(8))
    scan(capped, range(8))
    capped.pin(prompt(512, 0))
    assert "of 9.0 MiB" in daemon.cli("quota", "capped", "9M").stdout
    assert sizes() == {"capped": 8 * MIB, "other": 16 * MIB}
    assert [has(capped, seed) for seed in (0, 1, 7)] == [True, False, True]
    assert capped.get(prompt(512, 1)).reason.kind == "evicted"
    if disk_budget != "0":
        to_ssd(daemon.client())
        assert daemon.disk_bytes() < 30 * MIB
        daemon.kill()
        daemon.start()
    capped.evict()
    scan(capped.with_salt("tenant"), range(8))
    assert sizes() == {"capped": 8 * MIB, "other": 16 * MIB}
    (listed,) = json.loads(daemon.cli("quota", "--json").stdout)["quotas"]
    assert (listed["name"], listed["bytes"], listed["used_bytes"]) == ("capped", 9 * MIB, 8 * MIB)
    assert "No model has" in daemon.cli("quota", "capped", "none").stdout
    scan(capped, range(8))
    assert sizes()["capped"] == 24 * MIB


def test_a_quota_that_cannot_be_meant_is_refused(daemon):
    scan(daemon.store(), [0])
    causes = {
        "model 20": "unit",
        "model 0": "ambiguous",
        "model lots": "lots",
        "nobody 1G": "no stored",
        "model": "SIZE",
    }
    for arguments, cause in causes.items():
        done = daemon.cli("quota", *arguments.split())
        assert done.returncode and cause in done.stderr
    assert has(daemon.store(), 0)
