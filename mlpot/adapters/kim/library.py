"""Finding kim-api, and building a model's folder into the library that it loads."""

import os
import platform
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch

from mlpot.compiler.cache import find_compiler
from mlpot.errors import CompileError, InputError

LIBRARY = "libkim-api-portable-model.so"
COMMON_FLAGS = "-O2 -fPIC -fno-math-errno -fno-strict-aliasing -ffp-contract=fast -fno-lto -Wno-psabi"
# For objcopy. The linker would keep one copy of a C++ template for all instruction sets, though the copies
# differ in their instructions and in how they align vectors. So each set keeps all but `create` to itself.
PRIVATE_FLAGS = "--remove-section=.group --wildcard --keep-global-symbol=_ZN*6createEPKc"
# That leaves g++'s "unique" symbols, which are constant data that all sets may share.
MERGE_FLAG = "-Wl,--allow-multiple-definition"
# Each names its architecture, since the compiler may be set up for a later one.
X86_FLAGS = {
    "baseline": "-march=x86-64 -mtune=generic",
    "avx2": "-march=x86-64 -mtune=haswell -mavx2 -mfma",
    "avx512": "-march=x86-64 -mtune=skylake-avx512 -mavx512f -mavx512dq -mavx512bw -mavx512vl -mfma",
}


class KimApi(NamedTuple):
    headers: Path
    library: Path


def find_kim_api(prefix: Path | None) -> KimApi | None:
    """The one under `prefix`, which must be there. Or else pkg-config's, or that of the `lmp` on the path."""
    if prefix is None:
        return next(filter(None, _installed()), None)
    if (found := _under(prefix)) is None:
        raise InputError(
            f"there is no kim-api under {prefix}: --kim-prefix must hold include/kim-api and "
            "lib/libkim-api.so, as the conda environment of LAMMPS does"
        )
    return found


def _installed() -> Iterator[KimApi | None]:
    if pkg_config := shutil.which("pkg-config"):
        asked = ([pkg_config, f"--variable={name}", "libkim-api"] for name in ("includedir", "libdir"))
        headers, libraries = (_run(command).stdout.strip() for command in asked)
        if headers and libraries:
            yield _in(Path(headers), [Path(libraries)])
    if lmp := shutil.which("lmp"):
        yield _under(Path(lmp).resolve().parent.parent)


def _under(prefix: Path) -> KimApi | None:
    return _in(prefix / "include", [prefix / "lib", prefix / "lib64", *prefix.glob("lib/*-linux-gnu")])


def _in(headers: Path, libraries: Sequence[Path]) -> KimApi | None:
    folders = [each for each in (headers, headers / "kim-api") if (each / "KIM_ModelHeaders.h").is_file()]
    files = [each / f"libkim-api.{ending}" for each in libraries for ending in ("so", "dylib")]
    files = [file for file in files if file.is_file()]
    return KimApi(folders[0].absolute(), files[0].absolute()) if folders and files else None


def flags_by_set(instructions: str) -> dict[str, str]:
    """The instruction sets to build on this machine, each with its flags."""
    known = X86_FLAGS if (sys.platform, platform.machine()) == ("linux", "x86_64") else {"baseline": ""}
    if instructions != "all" and instructions not in known:
        raise InputError(f"{instructions} can be built only under Linux on x86-64")
    return {name: flags for name, flags in known.items() if instructions in ("all", name)}


def build(folder: Path, kim: KimApi, instructions: str) -> None:
    """What the folder's CMake file does, for a machine that may have no CMake."""
    compiler, sets = find_compiler(), flags_by_set(instructions)
    plain = flags_by_set("baseline")["baseline"].split()
    glue = [f"-I{kim.headers}", "-DMLPOT_WITHOUT_CMAKE", *(f"-DMLPOT_HAS_{name}" for name in sets)]
    units = {"glue": ["portable_model.cpp", *plain, *glue], "tables": ["tables.cpp", *plain]}
    units |= {name: ["model.cpp", *flags.split(), f"-DMLPOT_TARGET={name}"] for name, flags in sets.items()}

    def step(*command: str) -> str:
        process = _run(command, cwd=folder)
        if process.returncode:
            errors = [line for line in process.stderr.splitlines() if "error:" in line and "exit" not in line]
            raise CompileError(f"{Path(command[0]).name} failed: {next(iter(errors), process.stderr[:400])}")
        return process.stdout.strip()

    def compiled(name: str) -> str:
        output = os.path.join(scratch, f"{name}.o")
        step(*compiler, "-std=c++17", *COMMON_FLAGS.split(), "-c", *units[name], "-o", output)
        if name in sets and sys.platform == "linux":
            step(step(*compiler, "-print-prog-name=objcopy"), *PRIVATE_FLAGS.split(), output)
        return output

    linking = ["-ldl"]
    if sys.platform == "linux":
        # The program's C++ library may be older than the compiler's, so a model brings its own where it can.
        has_archive = os.path.isabs(step(*compiler, "-print-file-name=libstdc++.a"))
        linking += ["-Wl,--version-script=symbols.map", MERGE_FLAG, *["-static-libstdc++"] * has_archive]
    with tempfile.TemporaryDirectory(prefix="mlpot-") as scratch:
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            objects = list(pool.map(compiled, units))
        # With no path to kim-api in it, the library takes the one that the program has loaded.
        step(*compiler, "-shared", *objects, str(kim.library), *linking, "-o", LIBRARY)


def require_loading(folder: Path, kim: KimApi) -> None:
    """Have kim-api load the model, which then compares itself with its samples.

    That takes another process, whose C++ library can be kim-api's. It leaves files beside the folder.
    """
    script = str(Path(__file__).with_name("loading.py"))
    scratch = {"HOME": str(folder.parent), "KIM_API_CONFIGURATION_FILE": str(folder.parent / "kim.config")}
    command = [sys.executable, "-I", "-S", script, str(kim.library), folder.name]
    process = _run(command, cwd=folder.parent, env=os.environ | scratch)
    if process.returncode:
        log = folder.parent / "kim.log"
        logged = log.read_text("utf-8", "replace").splitlines() if log.exists() else []
        causes = [*process.stderr.splitlines()[-1:], *(line for line in logged if "* error *" in line)]
        cause = next(iter(causes), f"loading it ended with the status {process.returncode}")
        raise CompileError(f"cannot export {folder.name}: {cause.removeprefix(f'{folder.name}: error: ')}")


def _run(
    command: Sequence[str], cwd: Path | None = None, env: dict[str, str] | None = None
) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        command, cwd=cwd, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
    )
