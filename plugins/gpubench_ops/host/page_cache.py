"""Puts files in and out of the page cache, and checks where they are. None of it needs root."""

import ctypes
import mmap
import os
import resource
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [
    ctypes.c_void_p,
    ctypes.c_size_t,
    ctypes.c_int,
    ctypes.c_int,
    ctypes.c_int,
    ctypes.c_long,
]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.mincore.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_char_p]
_MAP_FAILED = ctypes.c_void_p(-1).value
_PROBES = 256  # a round number: it tells cold from warm, and reads at most about 1 MiB


def evict(files: Sequence[Path]) -> None:
    for path in files:
        with path.open("rb") as file:
            with suppress(OSError):  # a read-only file system may refuse it
                os.fdatasync(file.fileno())  # dirty pages would stay
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def preload(files: Sequence[Path]) -> None:
    buffer = bytearray(8 * 2**20)
    for path in files:
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def cached_share(files: Sequence[Path]) -> float:
    """Returns the share of the files' bytes that are in the page cache, from 0 to 1."""
    sizes = {path: size for path in files if (size := path.stat().st_size)}
    cached = sum(_share(path, size) * size for path, size in sizes.items())
    return cached / sum(sizes.values()) if sizes else 0


def _share(path: Path, size: int) -> float:
    with path.open("rb", buffering=0) as file:
        # For a file that we neither own nor may write, mincore claims that every page is cached.
        if os.fstat(file.fileno()).st_uid == os.geteuid() or os.access(path, os.W_OK, effective_ids=True):
            return _share_by_mincore(file.fileno(), size)
        return _share_by_probing(file.fileno(), size)


def _share_by_mincore(descriptor: int, size: int) -> float:
    address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
    if address == _MAP_FAILED:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    try:
        pages = ctypes.create_string_buffer(-(-size // mmap.PAGESIZE))
        if _libc.mincore(address, size, pages):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        return 1 - pages.raw.count(0) / len(pages)
    finally:
        _libc.munmap(address, size)


def _share_by_probing(descriptor: int, size: int) -> float:
    """Estimates the cached share from a sample of pages: one that is not cached costs a major fault."""
    offsets = range(0, size, max(size // _PROBES // mmap.PAGESIZE, 1) * mmap.PAGESIZE)
    missed = []
    with mmap.mmap(descriptor, size, prot=mmap.PROT_READ) as mapped:
        mapped.madvise(mmap.MADV_RANDOM)  # a miss then fetches one page, not a stretch
        for offset in offsets:
            before = resource.getrusage(resource.RUSAGE_THREAD).ru_majflt
            _ = mapped[offset]
            if resource.getrusage(resource.RUSAGE_THREAD).ru_majflt > before:
                missed.append(offset)
    for offset in missed:
        os.posix_fadvise(descriptor, offset, mmap.PAGESIZE, os.POSIX_FADV_DONTNEED)
    return 1 - len(missed) / len(offsets)
