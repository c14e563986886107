"""How the process that keeps a named arena is started."""

import sys

from tensorferry import _native

# It loads the extension alone, so it starts quickly and stays small.
_PROGRAM = """
import importlib.util, sys
spec = importlib.util.spec_from_file_location("_native", sys.argv[1])
spec.loader.exec_module(native := importlib.util.module_from_spec(spec))
native.run_keeper()
"""


def keeper_command() -> list[str]:
    """Empty if there is no interpreter to run: a frozen program would start itself again."""
    if not sys.executable or getattr(sys, "frozen", False):
        return []
    return [sys.executable, "-S", "-P", "-c", _PROGRAM, _native.__file__]
