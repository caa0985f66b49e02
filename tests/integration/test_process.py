"""status, start, stop, logs, the service, and doctor."""

import json
import os
import plistlib
import signal
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from click.testing import CliRunner

from caches import assert_hit, plain, prompt
from harness import BIN, until
from kvstore.wire import credentials
from kvstore.wire.errors import InvalidInput
from kvstore_client import Client
from kvstore_client.cli import managers
from kvstore_client.cli.main import main
from kvstore_client.doctor import trials
from kvstore_client.doctor.findings import run_check
from kvstore_client.tensors import transfer


def test_start_status_logs_and_stop(home):
    assert (home.cli("status").returncode, home.cli("stop").returncode) == (1, 0)
    assert "leave out the unit" in home.cli("start", "--budget", "28").stderr
    pid = json.loads(home.cli("start", "--disk-budget", "1T", "--dir", "~/my store", "--json").stdout)["pid"]
    assert ("already" in home.cli("start").stdout, home.cli("start", "--budget", "1G").returncode) == (True, 1)
    tokens = prompt(300)
    with Client(home.address) as client:
        store = client.for_id("model")
        store.put(tokens, plain(tokens))
        status = home.status()
        assert (status["pid"], status["directory"], status["problems"]) == (pid, f"{home.folder}/my store", [])
        assert [(worker["pid"], worker["model"]) for worker in status["workers"]] == [(os.getpid(), "model")]
        assert f"pid {pid}" in home.cli("status").stdout
        assert home.cli("logs", "-n", 1).stdout == Path(status["log_file"]).read_text().splitlines(True)[-1]
        assert f"Stopped kvstored (pid {pid})" in home.cli("stop").stdout
        assert home.cli("logs").stdout.endswith("stopped\n")
        assert home.cli("start", "--dir", "~/my store").returncode == 0
        assert_hit(store, tokens, plain(tokens), "ssd")
        assert client.stats()["ssd"]["budget_bytes"] == 1 << 40  # The default would have evicted from a full store.


def test_only_a_start_sets_the_disk_budget_that_later_starts_keep(home):
    def budget_after_a_plain_start():
        home.cli("stop")
        assert home.cli("start", "--dir", "~/store").returncode == 0
        with Client(home.address) as client:
            return client.stats()["ssd"]["budget_bytes"]

    home.cli("start", "--dir", "~/store", "--disk-budget", "1T")
    home.cli("stop")
    assert home.cli("check", "--dir", home.folder / "store").returncode == 0
    assert budget_after_a_plain_start() == 1 << 40
    for size in ("0", "2T"):
        assert home.cli("resize", "--disk-budget", size).returncode == 0
    assert budget_after_a_plain_start() == 1 << 40


def test_a_daemon_that_was_started_by_hand_and_has_been_paused(start_daemon):
    daemon = start_daemon(env={"KVSTORE_LOG_LEVEL": "info"})  # So it is not a fork, and has its own command line.
    command = [BIN / "kvstore-cli", "logs", "--follow", "--address", daemon.address]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as follower:
        try:
            assert "with 256.0 MiB" in follower.stdout.readline()
            daemon.restart("--budget", "64M")
            until(lambda: "with 64.0 MiB" in follower.stdout.readline())
        finally:
            follower.terminate()
    daemon.process.send_signal(signal.SIGSTOP)
    assert json.loads(daemon.cli("status", "--json").stdout)["pid"] == daemon.process.pid
    assert (daemon.cli("stop").returncode, daemon.process.wait(10)) == (0, 0)


CHATTER = """
import logging, pathlib, sys
from kvstored import logs
logs.set_up("info", pathlib.Path(sys.argv[1]))
for number in range(5000):
    logging.info("%d %s", number, "x" * 1000)
print(*map(len, (logs.RECENT.since(0)[0], logs.RECENT.since(4990)[0])), "last words", file=sys.stderr)
"""


def test_the_log_is_bounded_and_keeps_standard_error(tmp_path):
    with (tmp_path / "log").open("a") as log:
        subprocess.run([sys.executable, "-c", CHATTER, tmp_path / "log"], stderr=log, check=True)
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= 2 << 20
    assert (tmp_path / "log").read_text().endswith("1000 10 last words\n")


# As launchd does, it keeps a job for a moment after `bootout`, and refuses a `bootstrap` meanwhile.
LAUNCHCTL = """#!/bin/sh
cd "$HOME"
case "$1 $2" in
  "print gui/"*/*|"print user/"*/*)
    [ -f job ] && read -r domain < job && [ "$domain" = "${2%/*}" ] || exit 113
    if [ -f pid ]; then read -r pid < pid; echo "  pid = $pid"; fi
    if [ -f leaving ]; then /bin/rm job leaving; fi ;;
  "print gui/"*) [ -f desktop ] ;;
  "bootout "*) : > leaving ;;
  "bootstrap gui/"*) [ -f desktop ] && [ ! -f job ] && echo "$2" > job ;;
  "bootstrap user/"*) /usr/bin/grep -q Background "$3" && [ ! -f job ] && echo "$2" > job ;;
esac
"""


@pytest.fixture
def mac(home, monkeypatch):
    """Runs the command line with launchd as its manager."""
    (home.folder / "bin/launchctl").write_text(LAUNCHCTL)
    (home.folder / "bin/launchctl").chmod(0o755)
    monkeypatch.setattr(managers, "NATIVE", "launchd")

    def run(*arguments, **variables):
        result = CliRunner().invoke(main, arguments, env=home.env | variables | {"GRPC_VERBOSITY": "NONE"})
        assert result.exit_code == 0, result.output
        return result.output

    return run


@pytest.mark.parametrize("domain", ["gui", "user"])
def test_a_reinstall_waits_for_launchd_on_a_desktop_and_without(home, mac, domain):
    if domain == "gui":
        (home.folder / "desktop").touch()
    for _ in range(2):
        mac("service", "install")
        assert (home.folder / "job").read_text() == f"{domain}/{os.getuid()}\n"
    mac("service", "uninstall")
    assert not (home.folder / "job").exists()


def test_stop_unloads_the_service_if_the_daemon_is_its_own(home, mac):
    mac("service", "install")
    for is_its_own in (False, True):
        pid = json.loads(home.cli("start", "--budget", "64M", "--json").stdout)["pid"]
        (home.folder / "pid").write_text(f"{pid if is_its_own else 1}\n")
        mac("stop")
        assert ((home.folder / "job").exists(), home.status()) == (not is_its_own, None)


def test_credentials_outlast_a_reinstall_and_stay_out_of_the_service_file(home, mac):
    agent = home.folder / "Library/LaunchAgents/kvstore.kvstored.plist"
    agent.parent.mkdir(parents=True)
    by_hand = {
        "AWS_ACCESS_KEY_ID": "old",
        "AWS_SECRET_ACCESS_KEY": 's3cr"et\\',
        "AWS_SESSION_TOKEN": "t",
        "AWS_REGION": "r",
    }
    agent.write_bytes(plistlib.dumps({"EnvironmentVariables": by_hand}))
    for _ in range(2):
        mac("service", "install", "--shared", "s3://bucket")
        arguments = plistlib.loads(agent.read_bytes())["ProgramArguments"]
        path = Path(arguments[arguments.index("--credentials") + 1])
        assert (credentials.read(path), b"s3cr" in agent.read_bytes()) == (by_hand, False)
    newer = {"AWS_ACCESS_KEY_ID": "new", "AWS_SECRET_ACCESS_KEY": "hush"}
    assert "hush" not in mac("service", "install", "--shared", "s3://bucket", "--print", **newer)
    mac("service", "install", "--shared", "s3://bucket", **newer)
    assert tomllib.loads(path.read_text()) == newer | {"AWS_REGION": "r"}
    path.write_text("AWS_SECRET_ACCESS_KEY = hush")
    with pytest.raises(InvalidInput, match="must look like") as refusal:
        credentials.read(path)
    assert "hush" not in str(refusal.value)
    path.chmod(0o644)
    with pytest.raises(InvalidInput, match="chmod 600"):
        credentials.read(path)


def test_the_daemon_takes_its_credentials_from_the_file(home):
    credentials.write(home.folder / "keys.toml", {"AWS_ACCESS_KEY_ID": "half a set"})
    refused = home.cli("start", "--shared", "s3://bucket", "--credentials", home.folder / "keys.toml")
    assert "set AWS_SECRET_ACCESS_KEY" in refused.stderr


def test_doctor_passes_here_and_its_report_can_be_shared(home):
    home.cli("start", "--budget", "64M")
    with Client(home.address) as client:
        client.for_id("a secret model").put([1], plain([1]))
        client.flush()
    before = set(home.folder.rglob("*"))
    done = home.cli(
        "doctor", AWS_SECRET_ACCESS_KEY="secret", KVSTORE_TOKEN="a secret of many letters", HF_HUB_OFFLINE="1"
    )
    assert (done.returncode, done.stdout.count("exact through"), "GiB/s" in done.stdout) == (0, 6, True), done.stdout
    assert not any(text in done.stdout + done.stderr for text in ("secret", str(home.folder)))
    assert max(map(len, done.stdout.splitlines())) <= 80
    assert set(home.folder.rglob("*")) == before


@pytest.mark.parametrize("family", trials.FAMILIES)
def test_doctor_notices_rows_that_come_back_wrong(common_daemon, monkeypatch, family):
    copy = transfer.copy
    monkeypatch.setattr(
        transfer, "copy", lambda *arguments, into_cache: into_cache or copy(*arguments, into_cache=False)
    )
    runner = trials.Trials(common_daemon.client(), common_daemon.client(shared_memory=False))
    assert run_check(family, lambda: runner.round_trip(family))[1:] == (
        "FAIL",
        "other values came back through shared memory",
    )
