import os
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from gpubench_ops.host import page_cache
from tests.needs import missing

NOBODY = 65534


@pytest.fixture
def shards():
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:  # /tmp may be a RAM disk
        Path(folder).chmod(0o755)
        files = [Path(folder, name) for name in ("large", "small", "empty")]
        for file, mib in zip(files, (24, 8, 0), strict=True):
            file.write_bytes(b"x" * mib * 2**20)
            file.chmod(0o644)
        yield files


@contextmanager
def as_user(owner):
    if not owner and os.geteuid():
        missing("root, to act as another user")
    before = os.geteuid()
    os.seteuid(before if owner else NOBODY)
    try:
        yield
    finally:
        os.seteuid(before)


@pytest.mark.parametrize("owner", [True, False], ids=["owner", "another user"])
def test_cold_and_warm_are_made_and_seen(shards, owner):
    with as_user(owner):
        page_cache.evict(shards)
        assert [page_cache.cached_share(shards) for _ in range(2)] == [0, 0]  # looking leaves it cold
    assert page_cache.cached_share(shards) == 0
    with as_user(owner):
        page_cache.preload(shards)
        assert page_cache.cached_share(shards) == 1
        page_cache.evict(shards[:1])
        assert page_cache.cached_share(shards) == 0.25


@pytest.mark.parametrize("owner", [True, False], ids=["owner", "another user"])
def test_a_ram_disk_is_seen_to_stay_cached(owner):
    with tempfile.NamedTemporaryFile(dir="/dev/shm") as file:
        path = Path(file.name)
        path.write_bytes(b"x" * 2**20)
        path.chmod(0o644)
        with as_user(owner):
            page_cache.evict([path])
            assert page_cache.cached_share([path]) == 1
