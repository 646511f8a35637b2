"""Building C++ into shared libraries, once for each machine.

An entry's name is a hash of all that went into it, and it ends in a hash of its own bytes. It is built
elsewhere and renamed into place, so a kill or a second process never leaves half of one.
"""

import ctypes
import hashlib
import os
import platform
import shutil
import subprocess
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path

from mlpot.errors import CompileError
from mlpot.files import write_atomically

_FLAGS = (
    "-std=c++17",
    "-O2",
    "-fPIC",
    "-shared",
    "-fno-math-errno",
    "-fno-strict-aliasing",
    "-ffp-contract=fast",
)
_DIGEST_BYTES = 32
NO_COMPILER = "no C++ compiler was found: install g++ or clang++, or name one in the CXX variable"


class NotCachedError(CompileError):
    """The library would have to be built, and that was not allowed."""


def cache_folder() -> Path | None:
    """A folder that no other user can write to, since what is in it gets run. None if there is none."""
    base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = Path(os.environ.get("MLPOT_CACHE") or Path(base, "mlpot")) / "kernels"
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.stat()
    except OSError:
        return None
    return folder if status.st_uid == os.getuid() and not status.st_mode & 0o022 else None


@cache
def _machine() -> str:
    """What decides the instructions that `-march=native` picks, and the C library that they call."""
    facts = [platform.machine(), platform.system(), platform.node()]
    with suppress(OSError), open("/proc/cpuinfo") as lines:
        first = iter(lines.readline, "\n")
        facts[2:] = [
            line for line in first if line.startswith(("model name", "flags", "Features", "CPU part"))
        ]
        facts.append(
            os.confstr("CS_GNU_LIBC_VERSION") or "" if "CS_GNU_LIBC_VERSION" in os.confstr_names else ""
        )
    return " ".join(facts)


def find_compiler() -> str:
    names = [os.environ["CXX"]] if os.environ.get("CXX") else ["g++", "clang++", "c++"]
    if (found := next(filter(None, map(shutil.which, names)), None)) is None:
        raise CompileError(NO_COMPILER)
    return found


def load_library(source: str, may_build: bool = True) -> ctypes.CDLL:
    if os.name != "posix":
        raise CompileError("kernels are built only on Linux and macOS")
    name = hashlib.sha256("\0".join([source, *_FLAGS, _machine()]).encode()).hexdigest()[:40] + ".so"
    folder = cache_folder()
    if library := _stored(folder, name):
        return library
    if not may_build:
        raise NotCachedError("it has not been built yet")
    with _turn_to_build(folder, name):
        return _stored(folder, name) or _build_and_keep(source, folder, name)


def _stored(folder: Path | None, name: str) -> ctypes.CDLL | None:
    if folder is not None:
        with suppress(OSError):
            stored = (folder / name).read_bytes()
            if hashlib.sha256(stored[:-_DIGEST_BYTES]).digest() == stored[-_DIGEST_BYTES:]:
                return ctypes.CDLL(str(folder / name))
    return None


@contextmanager
def _turn_to_build(folder: Path | None, name: str) -> Iterator[None]:
    """So that the ranks of a parallel run start one compiler, not one each. Without locks, each builds."""
    import fcntl

    with ExitStack() as stack:
        if folder is not None:
            with suppress(OSError):
                lock = folder / f"{name}.lock"
                stream = stack.enter_context(lock.open("ab"))
                stack.callback(lock.unlink, missing_ok=True)
                fcntl.flock(stream, fcntl.LOCK_EX)
        yield


def _build_and_keep(source: str, folder: Path | None, name: str) -> ctypes.CDLL:
    with tempfile.TemporaryDirectory(prefix="mlpot-") as scratch:
        built = Path(scratch, name)
        _build(source, built)
        try:
            if folder is None:
                raise OSError("there is no folder that only this user can write to")
            code = built.read_bytes()
            write_atomically(folder / name, code + hashlib.sha256(code).digest())
            built = folder / name
        except (OSError, ValueError) as error:
            warnings.warn(
                f"compiled kernels cannot be kept ({error}): set MLPOT_CACHE to a folder", stacklevel=2
            )
        try:
            return ctypes.CDLL(str(built))
        except OSError as error:
            raise CompileError(f"a compiled kernel cannot be loaded: {error}") from error


def _build(source: str, output: Path) -> None:
    native = "-mcpu=native" if platform.machine() in ("arm64", "aarch64") else "-march=native"
    command = [find_compiler(), *_FLAGS, native, "-Wno-psabi", "-x", "c++", "-", "-o", str(output)]
    # Apple's compiler has no OpenMP, and the code then runs on one thread.
    for threads in (["-fopenmp"], []) if "pragma omp" in source else ([],):
        process = subprocess.run([*command, *threads], input=source, capture_output=True, text=True)
        if process.returncode == 0:
            return
    reason = next((line for line in process.stderr.splitlines() if "error" in line), process.stderr[:200])
    raise CompileError(f"the C++ compiler failed: {reason}")
