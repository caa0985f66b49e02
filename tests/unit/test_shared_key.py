"""The option that names the shared tier's key. Nothing here starts a daemon, or connects."""

import os

import pytest

from harness import cli
from kvstore.wire.addresses import default_config_file
from kvstore.wire.errors import InvalidInput
from kvstore.wire.options import resolve


def test_a_key_is_a_file_or_none_wherever_it_is_given(tmp_path):
    config = tmp_path / "kvstored.toml"
    for text, expected in (("none", "none"), (" None", "none"), ("team.key", tmp_path / "team.key"), ("", None)):
        config.write_text(f'shared-key = "{text}"')
        options = resolve({"config": str(config)}, {})
        assert (options.shared_key, options.config_folder) == (expected, tmp_path)
    assert resolve({"config": str(config)}, {"KVSTORE_SHARED_KEY": "none"}).shared_key == "none"
    assert resolve({"config": os.devnull}, {}).config_folder == default_config_file().parent


def test_the_key_itself_is_refused_and_not_repeated(tmp_path):
    config, key = tmp_path / "kvstored.toml", "5a" * 32
    config.write_text(f'shared_key = "{key}"')
    for flags in ({"config": os.devnull, "shared_key": key}, {"config": str(config)}):
        with pytest.raises(InvalidInput, match="not the key") as refusal:
            resolve(flags, {})
        assert key not in str(refusal.value)


@pytest.mark.parametrize("manager", ["launchd", "systemd"])
def test_a_service_file_has_the_path_of_the_key_and_not_the_key(tmp_path, manager):
    (tmp_path / "team.key").write_text("5a" * 32)
    command = ["service", "install", "--print", "--manager", manager, "--shared", "s3://bucket", "--shared-key"]
    named, plain = (cli(*command, value, cwd=tmp_path).stdout for value in ("team.key", "none"))
    assert str(tmp_path / "team.key") in named and "5a5a" not in named
    assert "none" in plain and "/none" not in plain
