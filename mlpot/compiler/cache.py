"""Building C++ into shared libraries, once for each machine.

An entry's name is a hash of all that went into it, and it ends in a hash of its own bytes. It is built
elsewhere and renamed into place, so a kill or a second process never leaves half of one.
"""

import ctypes
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
import warnings
from contextlib import nullcontext, suppress
from functools import cache
from itertools import takewhile
from pathlib import Path

from mlpot.errors import CompileError
from mlpot.files import cache_root, locked, write_atomically

_FLAGS = (
    "-std=c++17",
    "-O2",
    "-fPIC",
    "-shared",
    "-fno-math-errno",
    "-fno-strict-aliasing",
    "-ffp-contract=fast",
)
# By the widest instructions allowed. They only take away, so no choice builds what the processor cannot run.
_LIMITS = {"avx512": [], "avx2": ["-mno-avx512f"], "baseline": ["-mno-avx"]}
_DIGEST_BYTES = 32
NO_COMPILER = "no C++ compiler was found: install g++ or clang++, or name one in the CXX variable"


class NotCachedError(CompileError):
    """The library would have to be built, and that was not allowed."""


def cache_folder() -> Path | None:
    """A folder that no other user can write to, since what is in it gets run. None if there is none."""
    folder = cache_root() / "kernels"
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
        first = takewhile(str.strip, lines)
        features = [
            line for line in first if line.startswith(("model name", "flags", "Features", "CPU part"))
        ]
        facts[2:] = features or facts[2:]
        facts.append(
            os.confstr("CS_GNU_LIBC_VERSION") or "" if "CS_GNU_LIBC_VERSION" in os.confstr_names else ""
        )
    return " ".join(facts)


@cache
def _limit() -> list[str]:
    """Read once, since a loop and the kernels that it feeds must have vectors of one width."""
    name = os.environ.get("MLPOT_INSTRUCTIONS") or "avx512"
    if name not in _LIMITS:
        raise CompileError(f"MLPOT_INSTRUCTIONS must be one of {', '.join(_LIMITS)}, not {name!r}")
    return _LIMITS[name] if platform.machine() == "x86_64" else []


def find_compiler() -> list[str]:
    """Its command, which CXX may give with a wrapper or flags, as in "ccache g++"."""
    named = os.environ.get("CXX", "").strip()
    # A path with spaces in it need not be quoted.
    commands = [[named], shlex.split(named)] if named else [["g++"], ["clang++"], ["c++"]]
    for program, *arguments in commands:
        if found := shutil.which(program):
            return [found, *arguments]
    raise CompileError(NO_COMPILER)


def load_library(source: str, may_build: bool = True) -> ctypes.CDLL:
    if os.name != "posix":
        raise CompileError("kernels are built only on Linux and macOS")
    folder, threads = cache_folder(), ["-fopenmp"] * ("pragma omp" in source)
    if library := _stored(folder, _name(source, threads)):
        return library
    # One without threads has a name of its own, and serves only while the compiler can do no better.
    serial = _stored(folder, _name(source, [])) if threads else None
    if not may_build and serial is None:
        raise NotCachedError("it has not been built yet")
    try:
        return _built(source, threads, folder)
    except CompileError as error:
        if not threads:
            raise
        library = serial or _built(source, [], folder)
        warnings.warn(
            f"kernels run on one thread, since they cannot be built with OpenMP ({error})", stacklevel=2
        )
        return library


def _name(source: str, flags: list[str]) -> str:
    parts = [source, *_FLAGS, *flags, *_limit(), _machine()]
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:40] + ".so"


def _stored(folder: Path | None, name: str) -> ctypes.CDLL | None:
    if folder is not None:
        with suppress(OSError):
            stored = (folder / name).read_bytes()
            if hashlib.sha256(stored[:-_DIGEST_BYTES]).digest() == stored[-_DIGEST_BYTES:]:
                return ctypes.CDLL(str(folder / name))
    return None


def _built(source: str, flags: list[str], folder: Path | None) -> ctypes.CDLL:
    name = _name(source, flags)
    # So that the ranks of a parallel run start one compiler, not one each.
    with locked(folder / f"{name}.lock") if folder else nullcontext():
        return _stored(folder, name) or _build_and_keep(source, flags, folder, name)


def _build_and_keep(source: str, flags: list[str], folder: Path | None, name: str) -> ctypes.CDLL:
    with tempfile.TemporaryDirectory(prefix="mlpot-") as scratch:
        built = Path(scratch, name)
        _build(source, flags, built)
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


def _build(source: str, flags: list[str], output: Path) -> None:
    native = "-mcpu=native" if platform.machine() in ("arm64", "aarch64") else "-march=native"
    if fault := _failure(source, *_FLAGS, *flags, native, *_limit(), "-Wno-psabi", "-o", str(output)):
        require_standard("c++17", "kernels need g++ 8 or clang++ 10")
        raise CompileError(f"the C++ compiler failed: {fault}")


def require_standard(standard: str, needed: str) -> None:
    """Raise if the compiler is too old for that version of C++."""
    if fault := _failure("", f"-std={standard}", "-fsyntax-only"):
        raise CompileError(f"{needed}, or later: name such a compiler in the CXX variable ({fault})")


def _failure(source: str, *flags: str) -> str | None:
    """The compiler's first complaint, if it fails."""
    command = [*find_compiler(), *flags, "-x", "c++", "-"]
    try:
        process = subprocess.run(command, input=source, capture_output=True, text=True, errors="replace")
    except OSError as error:
        return str(error)
    errors = [line for line in process.stderr.splitlines() if "error" in line]
    return None if process.returncode == 0 else next(iter(errors), process.stderr[:200] or "no message")
