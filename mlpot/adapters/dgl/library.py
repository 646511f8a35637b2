"""Importing DGL on first use, quietly."""

import os
import sys
import threading
from importlib import import_module
from typing import Any

from mlpot.errors import MLPotError

_INSTALL = "pip install 'mlpot[dgl]' (it needs Python 3.11, the last that DGL has a wheel for)"
_IMPORTING = threading.Lock()


def import_dgl() -> Any:
    """The `dgl` package, on its PyTorch backend."""
    with _IMPORTING:
        # Told nothing, DGL prints a notice and writes its choice to ~/.dgl.
        choose = "dgl" not in sys.modules and "DGLBACKEND" not in os.environ
        if choose:
            os.environ["DGLBACKEND"] = "pytorch"
        try:
            dgl = import_module("dgl")
        except (ImportError, OSError, RuntimeError) as error:
            reason = str(error).strip().partition("\n")[0]
            raise MLPotError(f"cannot import DGL ({reason}): {_INSTALL}") from error
        finally:
            if choose:
                del os.environ["DGLBACKEND"]
    if dgl.backend_name != "pytorch":
        raise MLPotError(f"DGL runs on {dgl.backend_name}, and mlpot needs DGLBACKEND=pytorch")
    return dgl
