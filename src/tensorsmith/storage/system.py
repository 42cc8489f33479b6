"""Every call whose form depends on the operating system."""

import ctypes
import errno
import mmap
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from tensorsmith import _native
from tensorsmith.errors import StorageError

_HUGE_PAGE = 2 << 20
_MAP_NORESERVE = 0x4000  # lets a file larger than memory be mapped; Python names it from 3.13


@contextmanager
def explaining(action: str, path: object) -> Iterator[None]:
    """Turn an OSError into one that says what was being done, and to which file."""
    try:
        yield
    except StorageError:
        raise
    except OSError as error:
        raise failure(action, path, error) from error


def failure(action: str, path: object, error: OSError) -> StorageError:
    return StorageError(f"can't {action} {path}: {error.strerror or error}")


def boot_id() -> str:
    """Differs after a restart. Where the system doesn't say, it differs every time."""
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text()[:8]
    return os.urandom(4).hex()


def usable_cores() -> int:
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def allocate_pages(nbytes: int, *, huge: bool) -> memoryview:
    """Zeroed pages that go back to the system with their last view. Huge ones fault far less often."""
    if not huge or sys.platform != "linux":
        return memoryview(mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE))
    # The kernel aligns a mapping to huge pages only if its length is a multiple of one.
    pages = mmap.mmap(-1, nbytes + -nbytes % _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    with suppress(OSError):  # a kernel built without them
        pages.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(pages)[:nbytes]


def map_file(descriptor: int, size: int) -> memoryview:
    """A read-only view of a file.

    The pages under it are copy-on-write, because torch ignores DLPack's read-only flag: a write
    through it then changes a private page, where it would otherwise crash the process.
    """
    flags = mmap.MAP_PRIVATE | (_MAP_NORESERVE if sys.platform == "linux" else 0)
    return memoryview(mmap.mmap(descriptor, size, flags=flags)).toreadonly()


def open_to_read(path: str) -> int:
    return os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # so that opening a pipe doesn't wait for a writer


def read_runs(descriptor: int, offsets: Sequence[int], sizes: Sequence[int], out: memoryview) -> bool:
    """Fill `out` by positional reads. False means that the file ended first."""
    return _native.read_runs(descriptor, offsets, sizes, out)


def write_at(descriptor: int, offset: int, data: bytes | memoryview) -> None:
    left = memoryview(data)
    while left:
        written = os.pwrite(descriptor, left, offset)
        left, offset = left[written:], offset + written


def reserve(descriptor: int, size: int) -> None:
    """Give a new file its size, with its blocks where that is cheap: writes are then faster."""
    if sys.platform == "linux" and size:
        # Not posix_fallocate, which falls back on writing to every block.
        libc = ctypes.CDLL(None, use_errno=True)
        failed = libc.fallocate(descriptor, 0, ctypes.c_int64(0), ctypes.c_int64(size))
        if failed and (code := ctypes.get_errno()) in (errno.ENOSPC, errno.EDQUOT):
            raise OSError(code, os.strerror(code))
    os.ftruncate(descriptor, size)


def free_space(folder: Path) -> int | None:
    """None where the file system doesn't say, as with some network mounts."""
    status = os.statvfs(folder)
    return status.f_bfree * status.f_frsize if status.f_blocks else None


def sync(path: Path, *, drop_cache: bool = False) -> None:
    """Wait until a file, or a folder's list of files, is on disk. With `drop_cache`, it is next read from there."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
        if drop_cache and sys.platform == "linux":
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some mounts can't sync
            raise
    finally:
        os.close(descriptor)


def rename_unless_taken(source: Path, target: Path) -> None:
    """Rename a file, or raise FileExistsError, even if the target appeared a moment ago."""
    try:
        os.link(source, target)
    except OSError as error:
        if os.path.lexists(target):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST)) from error
        os.rename(source, target)  # a file system without hard links
    else:
        os.unlink(source)


@contextmanager
def signals_deferred() -> Iterator[None]:
    """Hold back Ctrl-C and polite kills, for a few steps that must all happen."""
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM, signal.SIGHUP})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)


def interrupt_on_termination() -> None:
    """Make a polite kill or a closed terminal unwind like Ctrl-C, so that temporary files go."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:  # nohup's choice stands
            signal.signal(number, signal.default_int_handler)
