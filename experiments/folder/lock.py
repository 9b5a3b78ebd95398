"""Keeps a folder to one process at a time."""

import errno
import os
import socket
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from research.errors import InputError

# It names its owner, and is empty if there is none. Deleting it instead would let one process
# lock the old file while another locks a new one.
LOCK_FILE = ".headway.lock"


@contextmanager
def claim(folder: Path) -> Iterator[None]:
    """Makes the folder if need be, and holds it until the block or the process ends.

    Raises an `InputError` if it cannot be written, or another process holds it. Claims of one
    folder must not be nested.
    """
    with ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()  # the lock file may be there already
            file = stack.enter_context((folder / LOCK_FILE).open("a+b", buffering=0))
            _take(file, folder)
        except FileExistsError as error:
            raise InputError(f"cannot make the folder {folder}: it is a file") from error
        except OSError as error:
            raise InputError(f"cannot write to the folder {folder}: {error.strerror}") from error
        try:
            yield
        finally:
            with suppress(OSError):
                file.truncate(0)


def _take(file: BinaryIO, folder: Path) -> None:
    """The system's lock decides, since it ends with its process. Failing that, the name does."""
    file.seek(0)
    locked = _try_to_lock(file)
    pid, _, host = file.read().decode(errors="replace").strip().partition(" ")
    in_use = f"{folder} is in use by another run"
    if host:
        in_use += f" (process {pid} on {host})"
    if locked is False:
        raise InputError(f"{in_use}; wait for it, or choose another folder")
    if locked is None and _may_be_running(pid, host):
        raise InputError(f"{in_use}; if that has ended, delete {folder / LOCK_FILE}")
    file.truncate(0)
    file.write(f"{os.getpid()} {socket.gethostname()}\n".encode())


def _try_to_lock(file: BinaryIO) -> bool | None:
    """Returns whether it got the lock, or None if there are no locks here."""
    if not hasattr(os, "lockf"):
        return None
    try:
        os.lockf(file.fileno(), os.F_TLOCK, 0)
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EAGAIN):
            return False
        return None
    return True


def _may_be_running(pid: str, host: str) -> bool:
    if not pid.isdecimal():
        return False
    if host != socket.gethostname() or os.name != "posix":
        return True  # there is no way to ask
    try:
        os.kill(int(pid), 0)
    except ProcessLookupError:
        return False
    except PermissionError:
        return True  # it is another user's
    return int(pid) != os.getpid()  # a restarted container gives out the same ids again
