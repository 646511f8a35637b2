"""A program that has a kim-api library create a model, and exits with its status: loading.py LIBRARY NAME"""

import sys
from ctypes import CDLL, byref, c_int, c_void_p

# Each is a structure of one integer.
_SETTINGS = "NUMBERING_zeroBased LENGTH_UNIT_A ENERGY_UNIT_eV CHARGE_UNIT_e TEMPERATURE_UNIT_K TIME_UNIT_ps"


def create_model(library: str, name: str) -> int:
    kim = CDLL(library)
    settings = [c_int.in_dll(kim, f"KIM_{setting}") for setting in _SETTINGS.split()]
    return kim.KIM_Model_Create(*settings, name.encode(), byref(c_int()), byref(c_void_p()))


if __name__ == "__main__":
    sys.exit(create_model(*sys.argv[1:]))
