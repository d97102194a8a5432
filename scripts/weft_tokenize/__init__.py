"""The parts of `weft-tokenize`, whose command line is in tokenize_text.py."""

import importlib
import shlex
import sys
from typing import Any


class InputError(Exception):
    """Something that the user can mend."""


def require(package: str, purpose: str) -> Any:
    """Imports a package that only some inputs need."""
    try:
        return importlib.import_module(package)
    except ModuleNotFoundError as error:
        name = package.partition(".")[0]
        command = f"{shlex.quote(sys.executable)} -m pip install {name}"
        raise InputError(f"{purpose} needs {name}, which is not installed; run `{command}`") from error
