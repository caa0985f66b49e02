import ctypes
import gc
import os
import platform
import resource
import signal
import sys
import tarfile
from contextlib import ExitStack, suppress

import pytest
from hypothesis import HealthCheck, settings

import forking
import patience
from harness import EVERYTHING, TESTS, Daemon, Home, InProcess
from stock_answers import StockAnswers

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4

forking.is_on = sys.platform == "linux"
patience.lengthen_limits()
pytest.register_assert_rewrite("mix", "servers")

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--record-stock-answers", action="store_true", help="replace tests/data/stock-answers.json.gz")


def pytest_configure(config):
    """Sets what the tests' processes inherit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 4096)), hard))  # macOS starts at 256.
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's `&` ignores it, for child processes too.
    # MLX and gRPC wake a thread of their own for each operation. On busy cores each wake-up would preempt the caller,
    # which costs a third of a tiny model's time.
    with suppress(AttributeError, OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    if platform.libc_ver()[0] == "glibc":  # It would give each large array back, and fault its pages in again.
        ctypes.CDLL(None).mallopt(_M_MMAP_MAX, 0)
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 512 << 20)
    if forking.is_on and config.getoption("numprocesses", None) and not hasattr(config, "workerinput"):
        forking.share_parents()


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keeps the garbage collector from walking the imported libraries, both as they load and ever after."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(forking.OBJECTS_BETWEEN_COLLECTIONS)
        gc.enable()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol():
    """Frees a test's garbage at its end, and not amid a later test's measurement. What is left is not walked again."""
    try:
        return (yield)
    finally:
        gc.collect()
        gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def _private_settings(tmp_path_factory):
    """No test sees the user's own daemon, configuration or bucket."""
    for name in [name for name in os.environ if name.startswith(("KVSTORE_", "AWS_"))]:
        del os.environ[name]
    empty = tmp_path_factory.mktemp("config") / "empty.toml"
    empty.touch()
    os.environ["KVSTORE_CONFIG"] = str(empty)
    yield
    can_still_fork = forking.can_fork(forking.MLX_LM, os.environ)
    assert can_still_fork == forking.is_on, "a variable was left set, so every later process did its imports again"


def _finish(site):
    """Every store test ends with the store's own check."""
    try:
        if getattr(site, "running", True):
            assert site.check() == []
        if isinstance(site, Daemon) and site.process:
            assert "Traceback" not in site.log
    finally:
        site.remove()


@pytest.fixture
def start_daemon():
    started = []

    def start(*flags, env=None):
        started.append(Daemon(*flags, env=env))
        return started[-1].start()

    yield start
    try:
        while started:
            _finish(started.pop())
    finally:
        for daemon in started:
            daemon.remove()


@pytest.fixture
def daemon(start_daemon):
    return start_daemon()


@pytest.fixture
def home():
    home = Home()
    yield home
    home.remove()


@pytest.fixture
def in_process():
    started = []

    def start(**options):
        started.append(InProcess(**options))
        return started[-1]

    yield start
    for site in started:
        _finish(site)


@pytest.fixture(scope="module")
def common_daemon():
    daemon = Daemon().start()
    yield daemon
    _finish(daemon)


@pytest.fixture(scope="module")
def common_site():
    site = InProcess()
    yield site
    site.remove()


@pytest.fixture
def unpack():
    """Gives a daemon, not yet started, whose folder has the contents of an archive in tests/data."""
    daemon = Daemon()

    def unpacked(archive):
        with tarfile.open(TESTS / "data" / archive) as tar:
            tar.extractall(daemon.folder, filter="data")
        return daemon

    yield unpacked
    daemon.remove()


@pytest.fixture(params=["shared-memory", "streaming"])
def client(request, common_daemon):
    """A client of an empty store, on each of the two ways for bytes."""
    common_daemon.evict(EVERYTHING)
    with common_daemon.client(shared_memory=request.param == "shared-memory") as client:
        yield client
    assert common_daemon.check() == []


@pytest.fixture
def store(client):
    return client.for_id("model")


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """Gives the folder of a tiny model."""
    import tiny

    root = tmp_path_factory.mktemp("models")

    def folder(family, seed=0, **changes):
        path = root / "-".join(map(str, [family, seed, *changes.values()]))
        return path if path.exists() else tiny.save(family, path, seed, **changes)

    return folder


@pytest.fixture(scope="session")
def stock_answers(request):
    is_recording = request.config.getoption("--record-stock-answers")
    answers = StockAnswers(is_recording)
    yield answers
    if is_recording:
        answers.save()


@pytest.fixture
def launch(stock_answers):
    """Starts a server, which is killed after the test."""
    from servers import Server

    with ExitStack() as stack:
        yield lambda *args, kind=Server, **options: stack.enter_context(kind(*args, answers=stock_answers, **options))
