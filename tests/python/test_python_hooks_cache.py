"""The runtime for hooks in Python, and its cache."""

import os
import shutil
import time

import pytest
from python_hooks import EXAMPLES, command, without_componentize_py


def test_ranks_that_start_together_rebuild_a_damaged_cache_once(first_use):
    file, printed = first_use
    [notice] = [text for text in printed if text]
    assert "building the runtime" in notice and "is damaged" in notice
    assert {path.suffix for path in file.parent.iterdir()} == {".bin", ".lock"}


def test_a_later_start_is_quick_and_needs_no_builder(first_use, tmp_path):
    environment = without_componentize_py(tmp_path, first_use[0].parent)

    def seconds():
        started = time.monotonic()
        command("inspect", EXAMPLES / "powersgd.py", env=environment)
        return time.monotonic() - started

    assert any(seconds() < 1 for _ in range(10))


def flip_a_bit(file):
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)


def give_away(path):
    if os.geteuid() != 0:
        pytest.skip("only root can give a file away")
    os.chown(path, 12345, -1)


def link(file):
    file.symlink_to(file.rename(file.with_name("elsewhere")))


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (flip_a_bit, ".bin is damaged, and building it takes"),
        (lambda file: os.truncate(file, 5), ".bin is damaged, and building it takes"),
        (lambda file: file.chmod(0o606), ".bin can be written by other users, and building"),
        (give_away, ".bin belongs to another user, and building"),
        (link, ".bin can't be read"),
        (lambda file: file.parent.chmod(0o1777), "cache can be written by other users; remove"),
        (lambda file: give_away(file.parent), "cache belongs to another user; remove"),
    ],
)
def test_a_cache_that_cannot_be_trusted_is_not_run(first_use, tmp_path, spoil, cause):
    cache = shutil.copytree(first_use[0].parent, tmp_path / "cache")
    spoil(cache / first_use[0].name)
    environment = without_componentize_py(tmp_path, cache)
    assert cause in command("inspect", EXAMPLES / "powersgd.py", status=2, env=environment)
    shutil.rmtree(cache)
