"""The manual's examples run, and its links lead somewhere."""

import importlib.util
import json
import os
import re
import shutil
import sys
import tomllib

import pytest

import forking
from harness import BIN, TESTS
from kvstore.wire.options import resolve
from servers import Server, VlmServer

ROOT = TESTS.parent
RELEASED = json.loads((TESTS / "data/examples-0.1.0.json").read_text())


def blocks(page, language):
    found = re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)
    assert found
    return found


def versions(*sources):
    """Today's examples, one for each (page, language); and the release's, unless today's run all their lines."""
    today = ["\n".join(blocks(page, language)) for page, language in sources]
    released = ["\n".join(RELEASED[page][language]) for page, language in sources]
    remaining = iter("\n".join(today).splitlines())
    is_covered = all(line in remaining for line in "\n".join(released).splitlines())
    both = [pytest.param(today, id="today"), pytest.param(released, id="released")]
    return pytest.mark.parametrize("texts", both[:1] if is_covered else both)


def run(command, daemon, folder, imports=None):
    """Runs an example in a new process; or, given `imports`, in a fork of one that has them."""
    env = os.environ | {"KVSTORE_ADDRESS": daemon.address, "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"}
    done = forking.run(command, imports or (), fresh=not imports, env=env, cwd=folder)
    assert done.returncode == 0, done.stderr
    return done.stdout


@versions(("README.md", "python"), ("docs/api.md", "python"))
def test_the_python_examples(daemon, tmp_path, texts):
    run([sys.executable, "-c", "\n".join(texts)], daemon, tmp_path)
    assert daemon.stats()["puts"] > 5


@versions(("docs/cli.md", "sh"))
def test_the_command_line_examples(daemon, tmp_path, texts):
    output = run(["sh", "-ec", *texts], daemon, tmp_path)
    assert all(word in output for word in ("Stored", "Pinned", "Hit rate", "sound", "Evicted"))


@versions(("docs/serve.md", "sh"), ("docs/serve.md", "python"))
def test_the_serving_example(daemon, tmp_path, texts):
    command, code = texts
    with Server(re.search(r"--model (\S+)", command)[1], address=daemon.address) as server:
        server.await_listening()
        run([sys.executable, "-c", code.replace("8080", str(server.port))], daemon, tmp_path)


def test_the_asyncio_worker(daemon, tmp_path):
    run([sys.executable, "-c", *blocks("docs/engines.md", "python")], daemon, tmp_path, forking.MLX_LM)


@pytest.mark.skipif(not importlib.util.find_spec("mlx_vlm"), reason="mlx-vlm is not installed")
def test_the_mlx_vlm_examples(daemon, tmp_path):
    (command,), code = blocks("docs/mlx-vlm.md", "sh"), "\n".join(blocks("docs/mlx-vlm.md", "python"))
    with VlmServer(re.search(r"--model (\S+)", command)[1], address=daemon.address) as server:
        server.await_listening()
        run([sys.executable, "-c", code.replace("8080", str(server.port))], daemon, tmp_path, forking.MLX_VLM)


def test_the_agents_configurations_parse():
    assert tomllib.loads(*blocks("docs/agents.md", "toml"))["model_providers"]
    assert json.loads(*blocks("docs/agents.md", "json"))["provider"]


@pytest.mark.skipif(not shutil.which("grpcurl"), reason="grpcurl is not installed")
@versions(("docs/protocol.md", "sh"))
def test_the_grpcurl_example(daemon, tmp_path, texts):
    assert "budget_bytes" in run(["sh", "-ec", *texts], daemon, tmp_path)


@versions(("docs/daemon.md", "toml"))
def test_the_config_example(tmp_path, texts):
    (tmp_path / "kvstored.toml").write_text(*texts)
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
