"""The manual's examples run, and its links lead somewhere."""

import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
import tomllib

import pytest

from harness import BIN, TESTS
from kvstore.wire.options import resolve
from servers import Server, VlmServer

ROOT = TESTS.parent


def blocks(page, language):
    found = re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)
    assert found
    return found


def run(command, daemon, folder):
    env = os.environ | {"KVSTORE_ADDRESS": daemon.address, "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"}
    done = subprocess.run(command, env=env, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_python_examples(daemon, tmp_path):
    run(
        [sys.executable, "-c", "\n".join(blocks("README.md", "python") + blocks("docs/api.md", "python"))],
        daemon,
        tmp_path,
    )
    assert daemon.stats()["puts"] > 5


def test_the_command_line_examples(daemon, tmp_path):
    output = run(["sh", "-ec", *blocks("docs/cli.md", "sh")], daemon, tmp_path)
    assert all(word in output for word in ("Stored", "Pinned", "Hit rate", "sound", "Evicted"))


def test_the_serving_example(daemon, tmp_path):
    (command,), (code,) = blocks("docs/serve.md", "sh"), blocks("docs/serve.md", "python")
    with Server(re.search(r"--model (\S+)", command)[1], address=daemon.address) as server:
        server.await_listening()
        run([sys.executable, "-c", code.replace("8080", str(server.port))], daemon, tmp_path)


def test_the_asyncio_worker(daemon, tmp_path):
    run([sys.executable, "-c", *blocks("docs/engines.md", "python")], daemon, tmp_path)


@pytest.mark.skipif(not importlib.util.find_spec("mlx_vlm"), reason="mlx-vlm is not installed")
def test_the_mlx_vlm_examples(daemon, tmp_path):
    (command,), code = blocks("docs/mlx-vlm.md", "sh"), "\n".join(blocks("docs/mlx-vlm.md", "python"))
    with VlmServer(re.search(r"--model (\S+)", command)[1], address=daemon.address) as server:
        server.await_listening()
        run([sys.executable, "-c", code.replace("8080", str(server.port))], daemon, tmp_path)


def test_the_agents_configurations_parse():
    assert tomllib.loads(*blocks("docs/agents.md", "toml"))["model_providers"]
    assert json.loads(*blocks("docs/agents.md", "json"))["provider"]


@pytest.mark.skipif(not shutil.which("grpcurl"), reason="grpcurl is not installed")
def test_the_grpcurl_example(daemon, tmp_path):
    assert "budget_bytes" in run(["sh", "-ec", *blocks("docs/protocol.md", "sh")], daemon, tmp_path)


def test_the_config_example(tmp_path):
    (tmp_path / "kvstored.toml").write_text(*blocks("docs/daemon.md", "toml"))
    assert resolve({"config": str(tmp_path / "kvstored.toml")}, {}).budget == 28 << 30


def test_links():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for name, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", page.read_text()):
            target = page.parent / name if name else page
            assert target.exists(), (page.name, name)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


def test_each_guarantee_names_a_test_that_exists_or_says_that_it_has_none():
    promises = (ROOT / "docs/guarantees.md").read_text().split("## Stated limits")[0]
    code = "".join(path.read_text() for path in TESTS.rglob("test_*.py"))
    for cell in re.findall(r"([^|]*) \|$", promises, re.MULTILINE):
        names = re.findall(r"`(\w+)`", cell)
        assert names or cell.strip().startswith(("None", "The same", "Test", "---")), cell
        assert all(re.search(rf"^(def {name}\(|{name} =)", code, re.MULTILINE) for name in names), cell
