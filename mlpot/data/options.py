"""What a user can say about data files."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from mlpot.errors import InputError


@dataclass(frozen=True)
class ReadOptions:
    """What a file does not say itself. `mlpot.read` describes each."""

    energy_key: str | None = None
    forces_key: str | None = None
    stress_key: str | None = None
    units: str | Sequence[str | float] | None = None
    stress_unit: str | None = None
    elements: str | Sequence[str] | None = None
    format: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.format, str | None):
            raise InputError(
                f'format must be a name, or "file.py:function" for a reader, not {self.format!r}'
            )

    def key(self, label: str) -> str | None:
        return getattr(self, f"{label}_key")

    def require_units(self, kind: str, usual: str) -> None:
        """Raise unless the units are given, for a `kind` of file that does not record them."""
        if self.units is None:
            raise InputError(
                f"{kind} does not record its units. Give the energy and length with the units option, "
                f'such as units="{usual}" or units="eV,Angstrom".'
            )


def as_list(option: str | Sequence[str | float]) -> list:
    """An option's items. A command line gives them as one string."""
    return re.findall(r"""[^\s,'"()\[\]]+""", option) if isinstance(option, str) else list(option)
