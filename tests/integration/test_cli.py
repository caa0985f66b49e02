"""The command line, as installed."""

import json
import os
import plistlib
import pty
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import mlx.core as mx
import pytest
from mlx_lm import load
from mlx_lm.models import cache as lm

import forking
import tiny
from caches import assert_hit, assert_same, hybrid, plain, prompt, reach, windowed
from harness import BIN, Daemon, cli
from kvstore.wire.addresses import TcpAddress, UnixAddress
from kvstore.wire.errors import InvalidInput
from kvstore.wire.options import resolve
from kvstore.wire.text import parse_duration, parse_size

HOSTILE = "\x1b[31m[bold]:smile:\n\u202e"


def as_json(done):
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def assert_refused(done, message):
    assert (done.returncode != 0, message in done.stderr, "Traceback" in done.stderr) == (True, True, False), (
        done.stderr
    )


def test_sizes_and_durations():
    assert {parse_size(text) for text in ("28G", "28g", "28GB", "28GiB", "28 GB", " 28\u00a0gib\n")} == {28 << 30}
    assert [parse_size(text) for text in ("1.5G", "512M", "0", ".5k")] == [3 << 29, 512 << 20, 0, 512]
    assert [parse_duration(text) for text in ("90s", "7 days", "1.5H")] == [90, 604800, 5400]
    for text in ("", "G", "-1G", "1,5G", "28Q", "1e9", "nan", "9" * 30):
        with pytest.raises(InvalidInput, match="is not a size"):
            parse_size(text)
    with pytest.raises(InvalidInput, match="is not a duration"):
        parse_duration("7")


def test_flags_beat_variables_beat_the_file(tmp_path):
    config = tmp_path / "kvstored.toml"
    config.write_bytes(
        b'\xef\xbb\xbfbudget = "1G"\r\ndisk-budget = 0\r\ndir = "store"\r\nmetrics = 9400\r\n'
        b'listen = ["unix:/tmp/a", "[::1]:7000"]\r\nlog_level = "ERROR"\r\ndaily_write_cap = "1G"'
    )
    variables = {"KVSTORE_CONFIG": str(config), "KVSTORE_BUDGET": "2G", "KVSTORE_DAILY_WRITE_CAP": "2G"}
    options = resolve({"budget": "3G"}, variables)
    assert (options.budget, options.daily_write_cap, options.disk_budget) == (3 << 30, 2 << 30, 0)
    assert options.listen == (UnixAddress(Path("/tmp/a")), TcpAddress("::1", 7000))
    assert (options.dir, options.metrics, options.log_level) == (
        tmp_path / "store",
        TcpAddress("127.0.0.1", 9400),
        "error",
    )
    for text, message in (
        ('disk_bugdet = "1G"', "did you mean 'disk_budget'"),
        ("budget = 28G", 'must look like: budget = "28G"'),
        ("budget = true", "as text"),
        ('budget = "lots"', "budget in .*'lots' is not a size"),
    ):
        config.write_text(text)
        with pytest.raises(InvalidInput, match=message):
            resolve({"config": str(config)}, {})


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--budget", "28"), "leave out the unit"),
        (("--budget", "much"), "--budget: 'much' is not a size"),
        (("--disk-budget", "1K"), "too small"),
        (("--listen", "nowhere"), "is not an address"),
        (("--listen", "unix:/" + "x" * 120), "longer than"),
        (("--config", "/no/such/file"), "cannot read"),
        (("--shared", "bucket"), "s3://bucket/prefix"),
        (("--shared", "s3://bucket"), "needs credentials"),
    ],
)
def test_the_daemon_names_a_bad_option(flags, message):
    daemon = Daemon()
    assert_refused(forking.run(daemon.command(*flags), forking.DAEMON, timeout=60), message)
    assert not daemon.dir.exists()
    daemon.remove()


def test_with_no_daemon_each_command_says_how_to_start_one(tmp_path):
    (tmp_path / "p").write_text("Hello")
    model = ("--model", "m", "--prompt-file", tmp_path / "p")
    commands = [
        ("stats",),
        ("ls",),
        ("misses",),
        ("evict", "--all"),
        ("pin", "m"),
        ("unpin", "m"),
        ("flush",),
        ("check",),
    ]
    commands += [("resize", "--budget", "1G"), ("warm", *model), ("import", __file__, *model), ("export", "x", *model)]
    for command in commands:
        assert_refused(cli("--address", "unix:/tmp/kvstore-none/s", *command), "Start one with `kvstored`")


def test_the_installed_daemon_starts():
    assert_refused(forking.run([BIN / "kvstored", "--budget", "much"], forking.DAEMON, fresh=True), "is not a size")


def test_stats_does_not_import_mlx_or_numpy(daemon):
    done = daemon.cli("stats", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.split("|")[-1].strip().split(".")[0] for line in done.stderr.splitlines()}
    assert "grpc" in imported
    assert not imported & {"mlx", "mlx_lm", "numpy"}


def test_reports_show_what_happened_and_names_stay_text(daemon):
    store, tokens = daemon.store(HOSTILE), prompt(600)
    store.put(tokens, hybrid(tokens))
    store.put(tokens, hybrid(tokens))
    daemon.flush()
    store.get([*tokens, 1])
    store.get(tokens[:599])
    stats = as_json(daemon.cli("stats", "--json"))
    assert (stats["tokens_asked"], stats["ram"]["tokens_served"], stats["misses"]) == (1200, 600, {"no_checkpoint": 1})
    assert stats["bytes_saved_by_dedup"] == stats["bytes_received"] == stats["ram"]["used_bytes"]
    assert stats["bytes_written"] + stats["bytes_saved_by_compression"] == pytest.approx(
        stats["bytes_received"], abs=99
    )
    (model,) = as_json(daemon.cli("ls", "--json"))
    assert (model["name"], model["tokens"], model["hits"]) == (HOSTILE, 600, 1)
    assert [row["tokens"] for row in as_json(daemon.cli("ls", HOSTILE, "--json"))["prompts"]] == [600]
    assert "checkpoint" in as_json(daemon.cli("misses", "--json"))[0]["advice"]
    for command in ("stats", "ls", "misses"):
        text = daemon.cli(command, env=os.environ | {"COLUMNS": "200"}).stdout
        assert r"\x1b[31m[bold]:smile:\n\u202e" in text
        assert "\x1b" not in text
    assert "50.0%" in daemon.cli("stats").stdout


def test_watch_redraws_until_interrupted(daemon):
    ours, theirs = pty.openpty()
    command = [BIN / "kvstore-cli", "--address", daemon.address, "stats", "--watch"]
    with subprocess.Popen(command, stdout=theirs, env=os.environ | {"TERM": "xterm"}) as watcher:
        screen = b""
        for wanted in (b"Nothing is stored", b"newcomer"):
            while wanted not in screen:
                screen += os.read(ours, 65536)
            daemon.store("newcomer").put([1], plain([1]))
        watcher.send_signal(signal.SIGINT)
        assert watcher.wait() == 0


def test_evict_pin_flush_and_resize(daemon):
    store, first, second = daemon.store(), prompt(300), prompt(400, 1)
    for tokens in (first, second):
        store.put(tokens, windowed(tokens))
        daemon.store("other").put(tokens, plain(tokens))
    newest, oldest = as_json(daemon.cli("ls", "model", "--json"))["prompts"]
    assert "Pinned" in daemon.cli("pin", "model", "--prompt", newest["id"], "--for", "2h").stdout
    assert [row["pinned"] for row in as_json(daemon.cli("ls", "model", "--json"))["prompts"]] == [True, False]
    assert as_json(daemon.cli("unpin", "model", "--json"))["bytes"] > 0 == daemon.stats()["pinned_bytes"]
    assert as_json(daemon.cli("flush", "--json")) == {"durable": True}
    assert as_json(daemon.cli("resize", "--budget", "64 MB", "--json"))["budget_bytes"] == 64 << 20
    daemon.cli("evict", "model", "--prompt", oldest["id"])
    assert [reach(store, tokens, windowed) for tokens in (first, second)] == [0, 400]
    daemon.cli("evict", "--ram-only")
    assert_hit(store, second, windowed(second), "ssd")
    assert as_json(daemon.cli("evict", "--older-than", "1h", "--json"))["records"] == 0
    for arguments, message in (
        (("evict",), "say what to evict"),
        (("evict", ""), "give a MODEL"),
        (("evict", "modle"), "no stored model"),
        (("evict", "model", "--shared"), "no shared tier"),
        (("evict", "--older-than", "7"), "not a duration"),
        (("resize", "--budget", "5"), "too small"),
        (("check", "--dir", daemon.folder), "holds no store"),
    ):
        assert_refused(daemon.cli(*arguments), message)
    assert daemon.cli("evict", "--all", input="n\n").returncode == daemon.cli("evict", "--all").returncode == 1
    daemon.cli("evict", "model")
    assert [model["name"] for model in daemon.stats()["models"]] == ["other"]
    daemon.cli("evict", "--all", input="y\n")
    assert daemon.stats()["models"] == []


def test_warm_stores_what_every_chat_with_that_system_prompt_begins_with(daemon, tmp_path):
    folder, text = tiny.save("qwen3_next", tmp_path / "model"), "Answer briefly.\nCite the log."
    (tmp_path / "system.txt").write_bytes(b"\xef\xbb\xbf" + f"{text}\n\n".replace("\n", "\r\n").encode())
    command = ("warm", "--model", folder, "--prompt-file", tmp_path / "system.txt", "--json", "--pin", "1h")
    warmed = as_json(daemon.cli(*command))
    assert warmed["tokens"] == len(f"[system]{text}")
    model, tokenizer = load(str(folder))
    messages = [{"role": "system", "content": text}, {"role": "user", "content": "Hello"}]
    assert daemon.client().for_model(model).get(tokenizer.apply_chat_template(messages)).length == warmed["tokens"]
    assert daemon.stats()["pinned_bytes"] > 0
    assert_refused(daemon.cli("warm", "--model", tmp_path, "--prompt-file", __file__), "cannot load the model")


def test_import_and_export_from_the_command_line(daemon, tmp_path):
    folder, text, file = tiny.save("gemma3_text", tmp_path / "model"), "Remember this. " * 5, tmp_path / "a.safetensors"
    text = text.strip()
    stock = [BIN / "mlx_lm.cache_prompt", "--model", folder, "--prompt", text, "--prompt-cache-file", file]
    forking.run(stock, forking.MLX_LM).check_returncode()
    assert_refused(daemon.cli("import", file, "--model", folder, "--prompt", text + "!"), "is at offset")
    count = as_json(daemon.cli("import", file, "--model", folder, "--prompt", text, "--json"))["tokens"]
    (tmp_path / "ids.json").write_text(json.dumps([ord(character) for character in f"[user]{text}"]))
    exported = tmp_path / "b.safetensors"
    command = ("export", exported, "--model", folder, "--tokens-file", tmp_path / "ids.json", "--json")
    assert as_json(daemon.cli(*command))["tokens"] == count
    assert_same(lm.load_prompt_cache(str(exported)), lm.load_prompt_cache(str(file)))
    assert_refused(daemon.cli(*command), "exists")


def test_a_file_for_other_tokens_or_a_cut_one_imports_nothing(store, tmp_path):
    tokens, file, cut = prompt(300), tmp_path / "cache.safetensors", tmp_path / "cut.safetensors"
    state = lm.ArraysCache(1)
    state[0] = mx.ones((1, 4000))
    assert not store.export_file(file, tokens)
    assert not file.exists()
    store.put(tokens, [state])
    assert store.export_file(file, [*tokens, 1, 2]).length == 300
    store.evict()
    cut.write_bytes(file.read_bytes()[:-100])
    for path, given, message in (
        (cut, tokens, "not a whole"),
        (tmp_path / "missing.safetensors", tokens, "not a whole"),
        (file, tokens[:299], "holds 300 tokens, and 299"),
        (file, prompt(300, 1), "other tokens"),
    ):
        with pytest.raises(InvalidInput, match=message):
            store.import_file(path, given)
    assert store.get(tokens).reason.kind == "nothing_stored"
    assert store.import_file(file, "".join(map(chr, tokens)), tiny.tokenizer())
    assert_hit(store, tokens, [state])


def test_the_demo_agrees_with_itself_and_cleans_up(tmp_path):
    before = set(Path("/tmp").glob("kvstore-demo-*"))
    result = as_json(cli("demo", "--model", tiny.save("llama", tmp_path / "model"), "--json", fresh=True))
    assert (result["replies_agree"], result["cold"]["reused"], result["warm"]["tier"]) == (True, 0, "ssd")
    assert result["warm"]["reused"] == result["warm"]["tokens"] - 1
    assert set(Path("/tmp").glob("kvstore-demo-*")) <= before


AWKWARD = 'My Disk/100% "full" $HOME\\x'


def test_the_launchd_file(tmp_path):
    done = cli(
        "service", "install", "--print", "--manager", "launchd", "--budget", "28 GB", "--dir", AWKWARD, cwd=tmp_path
    )
    agent = plistlib.loads(done.stdout.encode())
    assert agent["ProgramArguments"][4:8] == ["--budget", "28 GB", "--dir", str(tmp_path.resolve() / AWKWARD)]
    assert agent["ExitTimeOut"] >= 60
    assert_refused(cli("service", "install", "--print", "--dir", "a\nExecStart=b"), "cannot hold")
    assert_refused(cli("service", "install", "--print", "--budget", "x"), "not a size")
    assert_refused(cli("service", "install", "--print", "--listen", "127.0.0.1:7000"), "--token-file")


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="systemd is not installed")
def test_the_systemd_unit(tmp_path):
    (tmp_path / "100% my python").symlink_to(Path(sys.prefix))
    python = tmp_path / "100% my python" / "bin" / "python"
    command = [python, "-m", "kvstore_client.cli", "service", "install", "--print", "--dir", f"/{AWKWARD}"]
    unit = subprocess.check_output(command, text=True, env=os.environ | {"XDG_CACHE_HOME": "/a b/%h"})
    assert "100%% my python" in unit
    (tmp_path / "kvstored.service").write_text(unit)
    verify = ["systemd-analyze", "verify", tmp_path / "kvstored.service"]
    done = subprocess.run(verify, capture_output=True, text=True)
    assert (done.returncode, "kvstored.service" in done.stderr) == (0, False), done.stderr
    dump = subprocess.run(
        verify, capture_output=True, text=True, env=os.environ | {"SYSTEMD_LOG_LEVEL": "debug"}
    ).stdout
    assert r'"/My Disk/100% \"full\" \$HOME\\x"' in dump
    assert "XDG_CACHE_HOME=/a b/%h" in dump


def test_install_status_and_uninstall_drive_the_service_manager(tmp_path):
    for name in ("systemctl", "launchctl"):  # Stand-ins that only record: a test must not touch the real services.
        (tmp_path / name).write_text(f'#!/bin/sh\necho "$@" >> "{tmp_path}/calls"\n')
        (tmp_path / name).chmod(0o755)
    homes = dict.fromkeys(("HOME", "XDG_CONFIG_HOME", "XDG_STATE_HOME", "PATH"), str(tmp_path))
    env = os.environ | homes | {"KVSTORE_ADDRESS": "unix:/tmp/kvstore-none/s"}
    cli("service", "install", "--print", env=env)
    assert not (tmp_path / "calls").exists()
    assert cli("service", "install", "--budget", "2G", env=env).returncode == 0
    status = json.loads(cli("service", "status", "--json", env=env).stdout)
    assert (status["installed"], status["answers"]) == (True, False)
    assert "2G" in Path(status["file"]).read_text()
    cli("service", "uninstall", env=env)
    assert not Path(status["file"]).exists()
    calls = (tmp_path / "calls").read_text()
    assert all(
        word in calls for word in (("bootstrap", "bootout") if sys.platform == "darwin" else ("enable", "disable"))
    )


def test_completion():
    assert "_KVSTORE_CLI_COMPLETE" in cli("completion", "zsh").stdout
    asking = {"_KVSTORE_CLI_COMPLETE": "bash_complete", "COMP_WORDS": "kvstore-cli ev", "COMP_CWORD": "1"}
    assert cli(env=os.environ | asking).stdout == "plain,evict\n"
