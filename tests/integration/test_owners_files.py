"""The owner's drives, files and slips of the hand: nothing is taken for what it is not, or replaced in silence."""

import os

import pytest
from click.testing import CliRunner

from caches import plain, prompt
from harness import until
from kvstore.ssd.directory import Directory
from kvstore.wire.errors import InvalidInput
from kvstore_client.cli import managers
from kvstore_client.cli.main import main
from kvstore_client.cli.prompts import GivenPrompt
from kvstore_client.doctor import machine
from kvstore_client.doctor.findings import run_check

CHAT = '{"messages": [\n{"role": "system", "content": "Be brief."},\n]}'

TMUTIL = """#!/bin/sh
case "$1" in
  addexclusion) echo "$2" > "$0.excluded" ;;
  isexcluded) if [ -f "$0.excluded" ]; then echo "[Excluded]    $2"; else echo "[Included]    $2"; fi ;;
  listlocalsnapshots) echo "Snapshots for disk $2:"
    for hour in 08 09 10; do echo "com.apple.TimeMachine.2026-01-05-${hour}0000.local"; done ;;
esac
"""


def stand_in(folder, name, script, monkeypatch):
    (folder / name).write_text(script)
    (folder / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")


def test_a_quantity_that_would_round_to_nothing_is_refused(in_process):
    site, tokens = in_process(), prompt(300)
    assert site.store().put(tokens, plain(tokens)) and site.flush()
    for command in ("resize --disk-budget 0.5", "quota model .9", "evict --older-than 0.5s", "pin model --for 0.1s"):
        done = CliRunner().invoke(main, ["--address", site.address, *command.split()])
        assert done.exit_code == 2 and "less than one" in done.output
    assert site.stats()["ssd"]["records"] and site.store().lookup(tokens).longest == 300


def given(path, **options):
    blank = dict.fromkeys(("prompt", "tokens_file", "role", "raw"))
    return GivenPrompt.take_from(blank | {"prompt_file": str(path)} | options).value


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("chat.json", CHAT, r"not valid JSON.*line \d"),
        ("chat.txt", CHAT, "not valid JSON"),
        ("chat.JSON", "// Mine.\n" + CHAT, "not valid JSON"),
        ("chat", "[{'role': 'user', 'content': 'Hello'}]", "not valid JSON"),
        ("chat.json", '{"messages": [{"content": "Be brief."}]}', "each with a"),
    ],
)
def test_a_chat_with_a_slip_in_it_is_not_taken_for_text(tmp_path, name, text, cause):
    (tmp_path / name).write_text(text)
    with pytest.raises(InvalidInput, match=cause):
        given(tmp_path / name)
    assert given(tmp_path / name, role="system") == text


@pytest.mark.parametrize("text", ['{"persona": "terse"}', "[Rules] Be brief.", 'Answer as {"role": "judge",}'])
def test_text_that_only_resembles_a_chat_is_text(tmp_path, text):
    (tmp_path / "prompt").write_text(text)
    assert given(tmp_path / "prompt") == text


def test_an_export_says_what_it_replaces(in_process, tmp_path, caplog):
    store, tokens, path = in_process().store(), prompt(300), tmp_path / "a.safetensors"
    store.put(tokens, plain(tokens))
    assert store.export_file(path, tokens) and not caplog.records
    assert store.export_file(path, tokens[:100])
    assert [record.levelname for record in caplog.records] == ["WARNING"] and f"replaced {path}" in caplog.text


@pytest.mark.parametrize(("manager", "program"), [("launchd", "launchctl"), ("systemd", "systemctl")])
def test_a_reinstall_says_what_it_replaces(home, monkeypatch, manager, program):
    stand_in(home.folder / "bin", program, '#!/bin/sh\n[ "$1" != print ]\n', monkeypatch)
    monkeypatch.setattr(managers, "NATIVE", manager)
    first, second = (
        CliRunner().invoke(main, ["service", "install", *flags], env=home.env)
        for flags in (["--budget", "3G", "--dir", "/tmp/my 100% store"], [])
    )
    assert (first.exit_code, second.exit_code) == (0, 0) and "replaces" not in first.output
    assert all(words in second.output for words in ("replaces", "--budget 3G", "'/tmp/my 100% store'"))


def test_the_root_of_a_macs_drive_is_taken(tmp_path):
    for name in (".fseventsd", ".Spotlight-V100", ".Trashes", ".TemporaryItems", ".DocumentRevisions-V100"):
        (tmp_path / name).mkdir()
    for name in (".VolumeIcon.icns", "._.Trashes", ".com.apple.timemachine.donotpresent", "notes.txt"):
        (tmp_path / name).write_text("theirs")
    with pytest.raises(InvalidInput, match=r"notes\.txt"):
        Directory(tmp_path)
    (tmp_path / "notes.txt").unlink()
    theirs = set(tmp_path.iterdir())
    directory = Directory(tmp_path)
    assert directory.allocated_bytes() == 0 and theirs < set(tmp_path.iterdir())
    directory.close()


def test_time_machine_leaves_the_store_out_and_the_doctor_names_its_snapshots(in_process, tmp_path, monkeypatch):
    stand_in(tmp_path, "tmutil", TMUTIL, monkeypatch)
    (tmp_path / "kvstore-format-1").touch()
    assert run_check("", lambda: machine.time_machine(tmp_path)).verdict == "warn"
    site, note = in_process(), tmp_path / "tmutil.excluded"
    until(lambda: note.exists() and note.read_text() == f"{site.dir.resolve()}\n")
    finding = run_check("", lambda: machine.time_machine(site.dir))
    assert finding.verdict == "ok" and "3 local snapshots" in finding.detail
    assert "com.apple.TimeMachine.2026-01-05-080000.local" in finding.detail
