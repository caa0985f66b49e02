"""Who can reach the daemon, and what it lets out."""

import datetime
import ipaddress
import os
import stat
import subprocess
import sys
import urllib.request

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from prometheus_client.parser import text_string_to_metric_families
from test_faults import refusal

from caches import assert_hit, plain, prompt, reach
from harness import Daemon, free_port
from kvstore_client import Client

TOKEN = "correct-horse-battery-staple"
WITH_TOKEN = {"KVSTORE_TOKEN": TOKEN}


@pytest.fixture
def certificate(tmp_path):
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "kvstored")])
    day = datetime.timedelta(1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    names = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    pem = serialization.Encoding.PEM
    (tmp_path / "cert").write_bytes(builder.add_extension(names, False).sign(key, hashes.SHA256()).public_bytes(pem))
    (tmp_path / "key").write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    return tmp_path / "cert", tmp_path / "key"


def test_everything_is_private_to_the_user(daemon):
    daemon.store().put(prompt(10), plain(prompt(10)))
    daemon.flush()
    paths = [path for path in daemon.folder.rglob("*") if path.name != "log"]
    assert len(paths) > 6
    assert [path for path in paths if stat.S_IMODE(path.stat().st_mode) & 0o077] == []


def test_tcp_needs_the_token(start_daemon):
    address, tokens = f"127.0.0.1:{free_port()}", prompt(600)
    daemon = start_daemon("--listen", address, env=WITH_TOKEN)
    with Client(address, token=TOKEN) as client:
        assert client.for_id("model").put(tokens, plain(tokens))
        assert_hit(client.for_id("model"), tokens, plain(tokens))
    for token in (None, TOKEN[:-1]):
        with Client(address, token=token) as client:
            store = client.for_id("model")
            assert "token is missing or wrong" in store.get(tokens).reason
            assert (store.lookup(tokens).matched, store.evict().records, client.wait_ready(0)) == (0, 0, False)
    assert reach(daemon.store(), tokens) == 600


def test_tls(start_daemon, certificate, tmp_path):
    address, tokens = f"127.0.0.1:{free_port()}", prompt(600)
    (tmp_path / "token").write_text(f"\ufeff{TOKEN}\r\n", encoding="utf-8")
    flags = ("--token-file", tmp_path / "token", "--tls-cert", certificate[0], "--tls-key", certificate[1])
    start_daemon("--listen", address, *flags)
    with Client(address, token_file=tmp_path / "token", tls_ca=certificate[0]) as client:
        assert client.for_id("model").put(tokens, plain(tokens))
        assert_hit(client.for_id("model"), tokens, plain(tokens))
    with Client(address, token=TOKEN) as client:
        assert not client.wait_ready(0)


def test_it_refuses_to_listen_unprotected(certificate):
    daemon, port = Daemon(), free_port()
    try:
        for flags, env, message in (
            (("--listen", f"127.0.0.1:{port}"), {}, "needs a token"),
            (("--listen", f"127.0.0.1:{port}"), {"KVSTORE_TOKEN": "short"}, "16 characters"),
            (("--listen", f"0.0.0.0:{port}"), WITH_TOKEN, "needs TLS"),
            (("--listen", f"127.0.0.1:{port}", "--tls-cert", certificate[0]), WITH_TOKEN, "both"),
            (("--listen", f"127.0.0.1:{port}", "--tls-cert", __file__, "--tls-key", __file__), WITH_TOKEN, "for TLS"),
        ):
            assert message in refusal(daemon.command(*flags), env=os.environ | env)
        assert not daemon.dir.exists()
    finally:
        daemon.remove()


def test_a_second_daemon_is_refused_and_the_first_untouched(start_daemon):
    port, tokens = f"127.0.0.1:{free_port()}", prompt(300)
    first = start_daemon("--listen", port, env=WITH_TOKEN)
    store = first.store()
    store.put(tokens, plain(tokens))
    other_dir, other_socket = first.folder / "other", f"unix:{first.folder}/other.sock"
    for directory, address, message in (
        (first.dir, other_socket, "another kvstored is using"),
        (other_dir, first.address, "another kvstored is listening"),
        (other_dir, port, "already in use"),
        (other_dir, f"unix:{first.folder}/log", "not a socket"),
    ):
        command = [sys.executable, "-m", "kvstored", "--dir", directory, "--listen", address]
        assert message in refusal(command, env=os.environ | WITH_TOKEN)
        assert reach(first.store(), tokens) == 300
    with Client(port, token=TOKEN) as client:
        assert reach(client.for_id("model"), tokens) == 300


def test_no_secret_reaches_logs_stats_metrics_or_the_disk(start_daemon):
    port, tokens = free_port(), [987654321] * 300
    flags = ("--listen", f"127.0.0.1:{free_port()}", "--metrics", port, "--log-level", "debug")
    daemon = start_daemon(*flags, env=WITH_TOKEN)
    store = daemon.client().for_id('a "model"\n', salt="tenant-secret")
    store.put(tokens, plain(tokens))
    store.get(tokens)
    store.get([*tokens[:5], 1, 2])
    daemon.flush()
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    metrics = opener.open(f"http://127.0.0.1:{port}/metrics").read().decode()
    samples = {
        (s.name, *s.labels.values()): s.value for f in text_string_to_metric_families(metrics) for s in f.samples
    }
    assert samples["kvstore_tokens_served_total", "ram"] == 304
    assert samples["kvstore_misses_total", "diverged"] == 1
    arguments = subprocess.check_output(["ps", "-ww", "-o", "args", "-p", str(daemon.process.pid)], text=True)
    for text in (metrics, daemon.log, str(daemon.stats()), arguments):
        assert not any(secret in text for secret in (TOKEN, "tenant-secret", "987654321"))
    assert not any(b"tenant-secret" in path.read_bytes() for path in daemon.dir.iterdir())
