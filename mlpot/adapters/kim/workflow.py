"""`mlpot.export`. The command takes its help from here, so torch is imported only when it runs."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from mlpot.errors import require_known_options
from mlpot.files import StrPath
from mlpot.simulation.inputs import Inputs
from mlpot.simulation.options import checked, python_errors

if TYPE_CHECKING:
    from mlpot.core.store import Model

_SOURCE_OPTIONS = ("trust_code", "dtype", "kind", "cutoff", "shift", "units", "returns", "param", "bind")


@python_errors()
def export(
    potential: "Model",
    output: StrPath,
    *,
    elements: Iterable[str | int] | str | None = None,
    data: StrPath | None = None,
    kim_prefix: StrPath | None = None,
    max_neighbors: int | None = None,
    instructions: Literal["all", "baseline", "avx2", "avx512"] = "all",
    overwrite: bool = False,
    **options: Any,
) -> Path:
    """Write a potential as an OpenKIM portable model, which LAMMPS runs without Python.

    The folder has the built library, its C++ sources, a CMake file, and a README with the LAMMPS lines. The
    library is compared with the potential before the folder appears.

    Args:
        potential: A `Potential`, a model's path, or a NumPy function's name, as in "file.py:energy".
        output: The folder. Its name is the model's, and takes letters, digits and underscores.
        elements: The element of each LAMMPS atom type, in order. The model knows no others. By default those
            of the data file, or the potential's.
        data: A LAMMPS data file, from which to take each type's element.
        kim_prefix: Where kim-api is installed, such as LAMMPS's conda environment. By default pkg-config or
            the lmp on the path tells. Without one, the folder gets no library, and a warning says so.
        max_neighbors: The most that an atom may have within the cutoff of a many-body term. More stop the
            run. By default, enough for a dense solid.
        instructions: Build for one instruction set of x86-64 alone. By default for all, and each node takes
            the widest that it has.
        overwrite: Replace an earlier export in that folder.
        **options: `trust_code`, `dtype`, and those that wrap a function, as in `predict`.

    Returns:
        The folder.

    Raises:
        MLPotError: If a term cannot be exported, or the library differs from the potential. An earlier export
            then stays as it was.
    """
    from mlpot.adapters.kim.exporting import write_model

    require_known_options(options, _SOURCE_OPTIONS)
    inputs = Inputs(potential, **checked(options, Inputs))
    own = checked({"max_neighbors": max_neighbors, "instructions": instructions}, export)
    write_model(
        inputs, output, elements=elements, data=data, kim_prefix=kim_prefix, overwrite=overwrite, **own
    )
    return Path(output)
