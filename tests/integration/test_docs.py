"""The programs and settings in this manual and in each release's work, and its links lead somewhere."""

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
from manual import EXAMPLES, PAGES, ROOT, TODAY, example
from servers import Server, VlmServer


def versions(*sources):
    """Gives a test each version's examples, one text for each source: a language and its pages.

    A release is left out if it has none, or if today's examples have all its blocks, as they are.
    """

    def texts(version):
        return [example(version, *source) for source in sources]

    def is_run_today(version):
        pages = ((language, page) for language, *pages in sources for page in pages)
        blocks = (block for language, page in pages for block in EXAMPLES[version].get(page, {}).get(language, ()))
        return all(block in "\n".join(texts(TODAY)) for block in blocks)

    assert all(texts(TODAY))
    chosen = [version for version in EXAMPLES if version == TODAY or not is_run_today(version)]
    return pytest.mark.parametrize("texts", list(map(texts, chosen)), ids=chosen)


def run(command, daemon, folder, imports=None):
    """Runs an example in a new process; or, given `imports`, in a fork of one that has them."""
    env = os.environ | {"KVSTORE_ADDRESS": daemon.address, "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"}
    done = forking.run(command, imports or (), fresh=not imports, env=env, cwd=folder)
    assert done.returncode == 0, done.stderr
    return done.stdout


@versions(("python", "README.md", "docs/python.md", "docs/api.md", "docs/prompt-files.md"))
def test_the_python_examples(daemon, tmp_path, texts):
    run([sys.executable, "-c", "\n".join(texts)], daemon, tmp_path)
    assert daemon.stats()["puts"] > 5


@versions(("sh", "docs/serve.md"), ("python", "docs/serve.md"))
def test_the_serving_example(daemon, tmp_path, texts):
    command, code = texts
    with Server(re.search(r"--model (\S+)", command)[1], address=daemon.address) as server:
        server.await_listening()
        run([sys.executable, "-c", code.replace("8080", str(server.port))], daemon, tmp_path)


@versions(("python", "docs/engines.md"))
def test_the_asyncio_worker(daemon, tmp_path, texts):
    run([sys.executable, "-c", *texts], daemon, tmp_path, forking.MLX_LM)


@pytest.mark.skipif(not importlib.util.find_spec("mlx_vlm"), reason="mlx-vlm is not installed")
@versions(("sh", "docs/mlx-vlm.md"), ("python", "docs/mlx-vlm.md"))
def test_the_mlx_vlm_examples(daemon, tmp_path, texts):
    command, code = texts
    with VlmServer(re.search(r"--model (\S+)", command)[1], address=daemon.address) as server:
        server.await_listening()
        run([sys.executable, "-c", code.replace("8080", str(server.port))], daemon, tmp_path, forking.MLX_VLM)


@versions(("toml", "docs/agents.md"), ("json", "docs/agents.md"))
def test_the_agents_configurations_parse(texts):
    assert tomllib.loads(texts[0])["model_providers"] and json.loads(texts[1])["provider"]


@pytest.mark.skipif(not shutil.which("grpcurl"), reason="grpcurl is not installed")
@versions(("sh", "docs/protocol.md"))
def test_the_grpcurl_example(daemon, tmp_path, texts):
    assert "budget_bytes" in run(["sh", "-ec", *texts], daemon, tmp_path)


@versions(("toml", "docs/daemon.md"))
def test_the_config_example(tmp_path, texts):
    (tmp_path / "kvstored.toml").write_text(*texts)
    assert resolve({"config": str(tmp_path / "kvstored.toml")}, {}).budget == 28 << 30


def test_links():
    for page in [*PAGES, ROOT / "CHANGELOG.md"]:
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
