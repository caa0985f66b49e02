"""An encrypted prefix: what its readers and writers can do, and how daemons come by its key."""

import hmac
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import zstandard
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from caches import assert_hit, assert_same, heavy, hybrid, noise, plain, prompt, reach
from harness import until
from kvstore.format import payload
from kvstore.format.records import Kind, fingerprint, model_id, scope_key
from kvstore.shared import names
from kvstore.shared.bucket import Bucket
from kvstore.shared.keys import KeyFile
from kvstore.shared.prefix import Prefix
from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire.errors import Unavailable
from kvstore_client.doctor.machine import own_daemon
from kvstore_client.tokens import as_tokens
from team import ENCRYPTED_AND_PLAIN, ONE_SEAWEED, PLAIN, await_next_second

pytestmark = ONE_SEAWEED
TOKENS = prompt(600)


def stored_records(site):
    tree = site.core.tiers.tree()
    return [record for root in site.core.usage_by_model.roots() for record in tree.descendants(tree.find(root))]


def with_a_put(site, cache, name="model"):
    assert site.store(name).put(TOKENS, cache) and site.flush()
    return site


def key_file(team, folder):
    return KeyFile(team.url, folder, None).path


def status_of(site):
    return " ".join(site.cli("status").stdout.split())


@ENCRYPTED_AND_PLAIN
def test_a_reader_learns_no_token_row_model_or_key(team):
    name, cache = "/Users/me/models/secret", noise(600, 256)
    site = with_a_put(team.join_in_process(), cache, name)
    seen = b"".join(path.encode() + team.read(path) for path in team.paths())
    block, model = as_tokens(TOKENS[:256]).tobytes(), pb.Model(id=name)
    secrets = [
        b"secret",
        model_id(model).encode(),
        scope_key(model)[:8].hex().encode(),
        zstandard.compress(block, 1)[16:48],
        fingerprint(block)[7::8][:8].hex().encode(),
        np.asarray(cache[0].keys)[0, 0, 0].tobytes(),
        *(record.key[:8].hex().encode() for record in stored_records(site)),
        *(record.key[:8] for record in stored_records(site) if record.is_anchor),
    ]
    assert [secret in seen for secret in secrets] == [not team.is_encrypted] * 14


def test_the_format_is_the_one_that_is_documented(team):
    """It follows docs/format.md and uses none of the product's code, so a change to what buckets hold fails here."""
    with_a_put(team.join_in_process(replace(team.config, key="none")), hybrid(TOKENS))
    plain_objects = {path: team.read(path) for path in team.paths()}
    team.raw.delete(team.paths())
    with_a_put(team.join_in_process(), hybrid(TOKENS))
    secret = bytes.fromhex(key_file(team, team.config.config_folder).read_text())

    def derive(key, purpose, salt=bytes(32)):
        return hmac.digest(hmac.digest(salt, key, "sha256"), f"kvstore {purpose}\1".encode(), "sha256")

    def mac(text):
        return hmac.digest(derive(secret, "names"), text.encode(), "sha256").hex()

    def decrypt(path):
        data = team.read(path)
        cipher = AESGCM(derive(derive(secret, "contents"), f"object {path}", data[:32]))
        starts = [32, *range(32 + 4096 + 16, len(data), 256 * 1024 + 16), len(data)]
        return b"".join(cipher.decrypt(n.to_bytes(12), data[a:b], None) for n, (a, b) in enumerate(pairwise(starts)))

    assert team.read("kvstore-key-id") == derive(secret, "key id").hex().encode()
    assert len(plain_objects) == len(team.objects()) == 6
    for plain_path, plain_object in plain_objects.items():
        _, *folders, leaf = plain_path.split("/")
        numbers, hint, key = leaf.rsplit("-", 2)
        ends = range(2, len(hint) + 1, 2) if plain_object else ()
        hint = "".join(mac(f"hint {folders[-1]} {hint[:end]}")[:2] for end in ends)
        folders = [name if name == "marks" else mac(f"key {name}")[: len(name)] for name in folders]
        path = "/".join(["e1", *folders, f"{numbers}-{hint}-{mac(f'key {key[:32]}')[:32]}"])
        if not plain_object:
            assert team.read(path) == b""
            continue
        content = decrypt(path)
        header_size = 4 + int.from_bytes(plain_object[:4], "little")  # The header has a stamp, which differs.
        frames = plain_object[header_size:]
        assert content[:32].hex() == key and content[40:44] == plain_object[:4]
        assert content[40 + header_size :] == frames.ljust(len(content) - 40 - header_size, b"\0")


def test_two_keys_share_no_name_and_two_uploads_no_bytes(team, tmp_path):
    first = with_a_put(team.join_in_process(), plain(TOKENS))
    before = {name.path: team.read(name.path) for name in team.objects()}
    first.store().evict(shared=True)
    await_next_second()
    with_a_put(first, plain(TOKENS))
    for path, earlier in before.items():
        agreeing = np.frombuffer(earlier, np.uint8) == np.frombuffer(team.read(path), np.uint8)
        assert agreeing.mean() < 0.02
    team.raw.delete(team.paths())
    with_a_put(team.join_in_process(replace(team.config, config_folder=tmp_path)), plain(TOKENS))

    def parts(paths):
        return {part for path in paths for part in path.replace("-", "/").split("/") if len(part) > 8}

    assert len(team.objects()) == 5 and not parts(before) & parts(team.paths())


@ENCRYPTED_AND_PLAIN
def test_a_size_does_not_tell_one_prompt_from_another(team):
    site = team.join_in_process()
    for seed in range(6):
        site.store().put(prompt(256, seed), heavy(prompt(256, seed)))
    assert site.flush()
    sizes = {len(team.read(name.path)) for name in team.objects(Kind.BLOCK)}
    assert len(sizes) <= 2 if team.is_encrypted else len(sizes) > 4
    assert max(sizes) < 0.9 * 2**20


@ENCRYPTED_AND_PLAIN
def test_an_object_that_is_changed_with_its_checksum_is_a_miss(team):
    cache = noise(600, 256)
    records = stored_records(with_a_put(team.join_in_process(), cache))
    block = next(record for record in records if (record.kind, record.end) == (Kind.BLOCK, 512))
    other_rows = np.random.default_rng(0).integers(0, 256, block.size, np.uint8)
    frames = b"".join(fragment.tobytes() for fragment in payload.encode(block.key, [other_rows]))
    path = team.objects(Kind.BLOCK)[1].path
    team.raw.put(path, team.read(path)[: -len(frames)] + frames)
    hit = team.join_in_process().store().get(TOKENS, allow_full=True)
    assert hit.length == (256 if team.is_encrypted else 600)  # In a plain prefix, the forgery is served.
    if team.is_encrypted:
        assert_same(hit.cache, cache, 256)


def test_objects_that_are_swapped_or_spliced_are_a_miss(team):
    first, segment = with_a_put(team.join_in_process(), heavy(TOKENS)), 256 * 1024 + 16
    head, path = (name.path for name in team.objects(Kind.BLOCK)[:2])
    earlier = team.read(path)
    team.raw.delete(path)
    with_a_put(first, heavy(TOKENS))
    data, second = team.read(path), 32 + 4096 + 16
    third, fourth = second + segment, second + 2 * segment
    forgeries = [
        team.read(head),
        data[:third] + earlier[third:],
        data[:second] + data[third:fourth] + data[second:third] + data[fourth:],
        data[:third],
    ]
    for forgery in forgeries:
        team.raw.put(path, forgery)
        site = team.join_in_process()
        assert (reach(site.store(), TOKENS, heavy), site.stats()["damaged"]) == (256, 1)
    team.raw.put(path, earlier)
    assert_hit(team.join_in_process().store(), TOKENS, heavy(TOKENS), "shared")


@ENCRYPTED_AND_PLAIN
def test_names_that_are_moved_or_changed_mislead_no_search(team):
    with_a_put(team.join_in_process(), hybrid(TOKENS))
    real = team.objects()
    folders = {name.path.rpartition("/")[0] for name in real}
    for name in real:
        leaf, data = name.path.rpartition("/")[2], team.read(name.path)
        for folder in folders:
            if not name.path.startswith(f"{folder}/"):
                team.raw.put(f"{folder}/{leaf}", data)
        team.raw.put(name.path.replace(f"-{name.start}-{name.end}-", f"-{name.start + 5}-{name.end}-"), data)
    assert_hit(team.join_in_process().store(), TOKENS, hybrid(TOKENS), "shared")


def test_a_copy_of_an_evicted_object_does_not_bring_it_back(team):
    site = with_a_put(team.join_in_process(), plain(TOKENS))
    site.store().evict(TOKENS)
    await_next_second()
    for path in team.paths():
        team.raw.put(path, team.read(path))
    assert reach(site.store(), TOKENS) == 0


def test_the_first_daemon_makes_the_key_and_one_without_it_works_locally(team, tmp_path):
    first = team.upload(TOKENS)
    made = key_file(team, team.config.config_folder)
    assert made.stat().st_mode & 0o777 == 0o600
    assert f"copy {made} to" in first.log and str(made) in status_of(first).replace(" ", "")
    assert "an encrypted shared tier" in own_daemon(first.client())
    secret = made.read_text().strip()
    assert secret not in first.log + str(first.stats()) + str([team.read(path) for path in team.paths()])

    (tmp_path / "kvstored.toml").touch()
    before, second, own = team.paths(), team.join("--config", tmp_path / "kvstored.toml"), prompt(300, 1)
    wanted = key_file(team, tmp_path)
    assert "lacks the key" in status_of(second) and str(wanted) in second.stats()["shared"]["problem"]
    assert reach(second.store(), TOKENS) == 0
    assert second.store().put(own, plain(own)) and not second.flush()
    assert_hit(second.store(), own, plain(own), "ram")
    assert "lacks the key" in second.cli("evict", "--all", "--shared", "--yes").stderr
    assert (team.paths(), list(tmp_path.glob("shared-*.key*"))) == (before, [])

    shutil.copy(made, wanted)
    until(lambda: not second.stats()["shared"]["problem"])
    assert_hit(second.store(), TOKENS, plain(TOKENS), "shared")
    assert second.flush()
    assert_hit(team.join_in_process().store(), own, plain(own), "shared")


def test_start_says_where_the_key_is_or_that_it_is_missing(team, home, weed):
    def start():
        done = home.cli("start", "--budget", "64M", "--shared", team.url, KVSTORE_CONFIG="", **weed.env)
        home.cli("stop")
        return done.stdout

    said = start()
    (made,) = home.folder.rglob("*.key")
    assert f"{made}; each other machine needs a private copy" in said
    made.unlink()
    assert "lacks the key" in start()


def refusal(config):
    with pytest.raises(Unavailable) as error:
        Prefix(config).open()
    return str(error.value)


@pytest.mark.parametrize("is_one_user", [False, True])
def test_of_two_first_daemons_one_wins(team, tmp_path, monkeypatch, is_one_user):
    folders, together, create = [tmp_path / "a", tmp_path / "ab"[not is_one_user]], threading.Barrier(2), Bucket.create
    monkeypatch.setattr(Bucket, "create", lambda *args: (together.wait(20), create(*args)))
    with ThreadPoolExecutor(2) as pool:
        attempts = [pool.submit(Prefix(replace(team.config, config_folder=folder)).open) for folder in folders]
    problems = [str(attempt.exception()) for attempt in attempts if attempt.exception()]
    assert len(problems) == (not is_one_user) and all("lacks the key" in problem for problem in problems)
    assert [path.suffix for path in tmp_path.glob("*/*.key*")] == [".key"]


def test_a_first_daemon_that_dies_as_it_wins_finds_its_key_again(team, tmp_path, monkeypatch):
    config, create = replace(team.config, config_folder=tmp_path), Bucket.create
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Bucket, "create", lambda *args: (create(*args), exit()))
        Prefix(config).open()
    assert Prefix(config).open().is_encrypted


def test_a_key_file_is_taken_as_people_save_it_and_a_bad_one_is_named(team, tmp_path):
    path = tmp_path / "folder" / "team.key"
    config = replace(team.config, key=path)
    Prefix(config).open()
    key = path.read_text().strip()
    path.write_text(f"\ufeff {key.upper()}\r\n\r\n")
    assert Prefix(config).open().is_encrypted
    for content, message in ((key[:-2], "is not a key"), ("", "is not a key"), (key[::-1], "another key")):
        path.write_text(content)
        assert message in refusal(config) and key[:20] not in refusal(config)
    path.write_text(key)
    path.chmod(0o644)
    assert "chmod 600" in refusal(config)
    assert "Is a directory" in refusal(replace(config, key=tmp_path))
    assert "needs another prefix" in refusal(replace(config, key="none"))


def test_a_prefix_that_lost_the_id_of_its_key_stays_encrypted_with_that_key(team, tmp_path):
    with_a_put(team.join_in_process(), plain(TOKENS))
    team.raw.delete(names.KEY_ID)
    assert "lacks the key" in refusal(replace(team.config, config_folder=tmp_path))
    assert_hit(team.join_in_process().store(), TOKENS, plain(TOKENS), "shared")
    assert names.KEY_ID in team.paths()


@pytest.mark.parametrize("is_named", [False, True])
def test_nothing_in_the_bucket_makes_a_daemon_that_had_a_key_go_plain(team, tmp_path, is_named):
    default = replace(team.config, config_folder=tmp_path)
    config = replace(default, key=tmp_path / "team.key") if is_named else default
    running, own = team.join_in_process(config), prompt(300, 1)
    keyless = replace(team.config, config_folder=tmp_path / "keyless")
    assert "lacks the key" in refusal(keyless)
    team.raw.delete(team.paths())
    with_a_put(team.join_in_process(replace(team.config, key="none")), plain(TOKENS))
    planted = team.paths()
    assert all("holds plain objects" in refusal(each) for each in (config, keyless))
    key = (config.key or key_file(team, tmp_path)).rename(tmp_path / "elsewhere")
    forgetful = team.join_in_process(default)  # With neither the key nor its option.
    assert "holds plain objects" in forgetful.stats()["shared"]["problem"]
    for site in (forgetful, running):
        assert reach(site.store(), TOKENS) == 0
        assert site.store().put(own, plain(own)) and site.flush() == (site is running)
    assert [path for path in team.paths() if not path.startswith("e1/")] == planted
    assert reach(team.join_in_process(replace(default, key=key)).store(), TOKENS) == 0


@PLAIN
def test_a_plain_prefix_stays_plain_and_status_says_how_to_move(team, tmp_path):
    with_a_put(team.join_in_process(), plain(TOKENS))
    site, own = team.join_in_process(replace(team.config, config_folder=tmp_path, key=None)), prompt(300, 1)
    assert_hit(site.store(), TOKENS, plain(TOKENS), "shared")
    assert site.store().put(own, plain(own)) and site.flush()
    assert all(path.startswith("v1/") for path in team.paths()) and list(tmp_path.iterdir()) == []
    assert "give every daemon a new prefix" in status_of(site) and "Problems none" in status_of(site)
    assert "a shared tier that is not encrypted" in own_daemon(site.client())
