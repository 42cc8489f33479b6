"""Every call whose form depends on the operating system. `native/file_io.cpp` has those that are made from C++."""

import errno
import mmap
import os
import shutil
import signal
import sys
import threading
import time
import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from tensorsmith import _native
from tensorsmith.base.passes import Advance, counted_pass, uncounted
from tensorsmith.base.units import MIB
from tensorsmith.errors import MissingFileError, StorageError

if sys.platform == "win32":
    import msvcrt
else:
    import fcntl

CAN_RENAME_OVER_LINKS = sys.platform != "win32"  # to folders

_HUGE_PAGE = 2 * MIB
_MAP_NORESERVE = 0x4000  # lets a file larger than memory be mapped; Python names it from 3.13
_MOST_MAPS = 55_000  # Linux gives a process 65,530, and with none left it can't allocate either
_SYNC_STEP = 16 * MIB
_START_WRITING, _WRITE_AND_WAIT = 2, 7  # flags of sync_file_range
_SLOW_TO_FREE = 64 * MIB
_LOCK_SECONDS = 10
_ACCESS_LIST = "system.posix_acl_access"
_TERMINATIONS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP", "SIGBREAK") if hasattr(signal, name)]
_seeking = threading.Lock()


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
    kind = MissingFileError if isinstance(error, FileNotFoundError) else StorageError
    return kind(f"can't {action} {path}: {error.strerror or error}")


def _linux_call(name: str, *arguments: int, wide: Sequence[int]) -> int:
    """A call that Python lacks. `wide` has the positions of the 64-bit arguments. Gives errno, or 0."""
    import ctypes

    typed = [(ctypes.c_int64 if at in wide else ctypes.c_int)(value) for at, value in enumerate(arguments)]
    return ctypes.get_errno() if getattr(_libc(), name)(*typed) else 0


# The machine


def boot_id() -> str:
    """Differs after a restart. Where the system doesn't say, it differs every time."""
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_bytes()[:8].decode()
    return os.urandom(4).hex()


def usable_cores() -> int:
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def return_freed_memory() -> None:
    """Once it has freed a large block, glibc keeps later ones for reuse, which Python's small objects never make."""
    if sys.platform == "linux" and hasattr(_libc(), "malloc_trim"):
        _libc().malloc_trim(0)


def allocate_pages(nbytes: int, *, huge: bool) -> memoryview:
    """Zeroed pages that go back to the system with their last view. Huge ones fault far less often."""
    if not huge or sys.platform != "linux":
        return memoryview(mmap.mmap(-1, nbytes, access=mmap.ACCESS_COPY))
    # The kernel aligns a mapping to huge pages only if its length is a multiple of one.
    pages = mmap.mmap(-1, nbytes + -nbytes % _HUGE_PAGE, access=mmap.ACCESS_COPY)
    with suppress(OSError):  # a kernel built without them
        pages.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(pages)[:nbytes]


# Reading


def open_to_read(path: str) -> int:
    if sys.platform == "win32":
        return os.open(path, os.O_RDONLY | os.O_BINARY)
    return os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # so that opening a pipe doesn't wait for a writer


def read_runs(descriptor: int, offsets: Sequence[int], sizes: Sequence[int], out: memoryview) -> tuple[int, int] | None:
    """Fill `out` by positional reads. Gives the file's size and modification time then, or None if it ended first."""
    if sys.platform == "win32":
        descriptor = msvcrt.get_osfhandle(descriptor)
    return _native.read_runs(descriptor, offsets, sizes, out)


@cache
def _libc() -> Any:
    import ctypes
    from ctypes import c_int, c_int64, c_size_t, c_ssize_t

    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.argtypes, libc.mmap.restype = (c_size_t, c_size_t, c_int, c_int, c_int, c_int64), c_ssize_t
    libc.munmap.argtypes = (c_size_t, c_size_t)
    return libc


class _Pages:
    """A map that holds no descriptor. Before Python 3.13 its own holds one, and a process may have only 256."""

    def __init__(self, address: int, size: int) -> None:
        # Not at exit, when other exit handlers may still read an array.
        weakref.finalize(self, _libc().munmap, address, size).atexit = False
        _live_maps.add(self)


_live_maps: weakref.WeakSet[_Pages] = weakref.WeakSet()


def map_file(descriptor: int, offset: int, size: int) -> memoryview | None:
    """A read-only view of a range that isn't empty. None where it can't be mapped, as on some mounts.

    The pages under it are copy-on-write, because torch ignores DLPack's read-only flag: a write
    through it then changes a private page, where it would otherwise crash the process.
    """
    lead = offset % mmap.ALLOCATIONGRANULARITY
    start, length = offset - lead, lead + size
    if sys.platform == "win32":
        try:
            return memoryview(mmap.mmap(descriptor, length, access=mmap.ACCESS_COPY, offset=start)).toreadonly()[lead:]
        except OSError:
            return None
    if len(_live_maps) >= _MOST_MAPS:
        return None
    flags = mmap.MAP_PRIVATE | (_MAP_NORESERVE if sys.platform == "linux" else 0)
    address = _libc().mmap(0, length, mmap.PROT_READ | mmap.PROT_WRITE, flags, descriptor, start)
    return None if address == -1 else _native.view_memory(address + lead, size, _Pages(address, length), True)


# Writing


def free_space(folder: Path) -> int | None:
    """None where the file system doesn't say, as with some network mounts."""
    if sys.platform == "win32":
        return shutil.disk_usage(folder).free
    status = os.statvfs(folder)
    return status.f_bfree * status.f_frsize if status.f_blocks else None


def reserve(descriptor: int, size: int) -> None:
    """Give a new file its size, with its blocks where that is cheap: writes are then faster."""
    if sys.platform == "linux" and size:
        # Not posix_fallocate, which falls back on writing to every block.
        code = _linux_call("fallocate", descriptor, 0, 0, size, wide=(2, 3))
        if code in (errno.ENOSPC, errno.EDQUOT):
            raise OSError(code, os.strerror(code))
    os.ftruncate(descriptor, size)


def write_at(descriptor: int, offset: int, data: bytes | memoryview) -> None:
    left = memoryview(data)
    while left:
        if sys.platform == "win32":
            with _seeking:
                os.lseek(descriptor, offset, os.SEEK_SET)
                written = os.write(descriptor, left)
        else:
            written = os.pwrite(descriptor, left, offset)
        left, offset = left[written:], offset + written


def _write_back(descriptor: int, size: int, advance: Advance) -> int:
    """In steps, since Ctrl-C can't interrupt one call, and fsync alone may have gigabytes to write.

    Gives the bytes that it covered. The rest are left to fsync.
    """
    offsets = range(0, size - _SYNC_STEP, _SYNC_STEP)
    for offset in offsets:
        _linux_call("sync_file_range", descriptor, offset, 4 * _SYNC_STEP, _START_WRITING, wide=(1, 2))
        code = _linux_call("sync_file_range", descriptor, offset, _SYNC_STEP, _WRITE_AND_WAIT, wide=(1, 2))
        if code in (errno.EIO, errno.ENOSPC, errno.EDQUOT):  # which fsync would not report again
            raise OSError(code, os.strerror(code))
        advance(_SYNC_STEP)
    return len(offsets) * _SYNC_STEP


def sync_files(paths: Sequence[Path], *, drop_cache: bool = False) -> None:
    """As a pass of their own, since much of a model may still be in the cache."""
    with counted_pass("Syncing", sum(path.stat().st_size for path in paths)) as advance:
        for path in paths:
            sync(path, drop_cache=drop_cache, advance=advance)


def sync(path: Path, *, drop_cache: bool = False, advance: Advance = uncounted) -> None:
    """Wait until a file, or a folder's list of files, is on disk. With `drop_cache`, it is next read from there."""
    if sys.platform == "win32" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if sys.platform == "win32" else os.O_RDONLY)
    try:
        size = os.fstat(descriptor).st_size
        written = _write_back(descriptor, size, advance) if sys.platform == "linux" else 0
        os.fsync(descriptor)
        advance(size - written)
        if sys.platform == "darwin":  # where fsync stops at the drive's own cache
            with suppress(OSError):
                fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
        if sys.platform == "linux" and drop_cache:
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some mounts can't sync
            raise
    finally:
        os.close(descriptor)


def copy_permissions(old: Path, new: Path) -> None:
    """Owner, group, mode and access list, as far as we may. Rights that were one group's never pass to another."""
    if sys.platform == "win32":  # where a file inherits its folder's
        return
    with suppress(OSError):  # the old file has gone, or the file system has no permissions
        status = old.stat()
        for owner in (status.st_uid, -1):  # only root may give a file away
            with suppress(OSError):
                os.chown(new, owner, status.st_gid)
                break
        mode = status.st_mode & 0o777
        if new.stat().st_gid != status.st_gid:
            mode = mode & ~0o070 | (mode & 0o007) << 3  # its members were "others"
        elif sys.platform == "linux":
            with suppress(OSError):
                os.removexattr(new, _ACCESS_LIST)  # one that it inherited from its folder
            with suppress(OSError):
                os.setxattr(new, _ACCESS_LIST, os.getxattr(old, _ACCESS_LIST))
        new.chmod(mode)


def rename_unless_taken(source: Path, target: Path) -> None:
    """Rename a file, or raise FileExistsError, even if the target appeared a moment ago."""
    if sys.platform == "win32":  # where that is what a rename does
        os.rename(source, target)
        return
    try:
        os.link(source, target)
    except OSError as error:
        if os.path.lexists(target):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST)) from error
        os.rename(source, target)  # a file system without hard links
    else:
        os.unlink(source)


def remove_folder(folder: Path) -> None:
    """Promptly. Freeing gigabytes takes seconds, and falls to whoever closes a file last: here, a child."""
    with ExitStack() as stack:
        large = []
        with suppress(OSError):
            for path in folder.rglob("*") if sys.platform != "win32" else ():
                if path.stat().st_size >= _SLOW_TO_FREE:
                    large.append(stack.enter_context(path.open("rb")).fileno())
        shutil.rmtree(folder, ignore_errors=True)
        if large and not folder.exists():
            from subprocess import DEVNULL, PIPE, Popen

            with suppress(OSError):
                child = Popen(["/bin/cat"], stdin=PIPE, stdout=DEVNULL, stderr=DEVNULL, pass_fds=large)
                stack.close()
                threading.Thread(target=child.communicate, daemon=True).start()  # which ends its input, and reaps it
    shutil.rmtree(folder, ignore_errors=True)  # NFS keeps a name for a file while it is open


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep our other processes out of a folder, where the system can. A kill releases it.

    We hold it for a few renames, so whoever keeps it for long is another program, such as `flock`, and is ignored.
    """
    with ExitStack() as stack:
        if sys.platform != "win32":
            with suppress(OSError):
                descriptor = os.open(folder, os.O_RDONLY)
                stack.callback(os.close, descriptor)
                deadline = time.monotonic() + _LOCK_SECONDS
                while time.monotonic() < deadline:
                    with suppress(BlockingIOError):
                        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                        break
                    time.sleep(0.01)
        yield


# Signals


@contextmanager
def signals_deferred() -> Iterator[None]:
    """Hold back Ctrl-C and polite kills, for a few steps that must all happen.

    By handler and not by mask: another thread would take a masked signal, and Python would still raise it here.
    """
    received: list[int] = []
    handlers: dict[int, Any] = {}
    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGINT, *_TERMINATIONS):
            if signal.getsignal(number) is not None:  # None is a handler from outside Python, which can't be put back
                handlers[number] = signal.signal(number, lambda number, _: received.append(number))
    try:
        yield
    finally:
        for each, handler in handlers.items():
            signal.signal(each, handler)
        for each in dict.fromkeys(received):
            signal.raise_signal(each)


def interrupt_on_termination() -> None:
    """Make a polite kill or a closed terminal unwind like Ctrl-C, so that temporary files go."""
    for number in _TERMINATIONS:
        if signal.getsignal(number) == signal.SIG_DFL:  # nohup's choice stands
            signal.signal(number, signal.default_int_handler)


def is_closed_pipe(error: OSError) -> bool:
    return isinstance(error, BrokenPipeError) or (sys.platform == "win32" and error.errno == errno.EINVAL)
