"""Acting on another library's module without being the one to import it."""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from typing import Any


def when_imported(name: str, act: Callable[[Any], None]) -> None:
    """Calls `act` with the module, now or as soon as it has been imported."""
    if name in sys.modules:
        act(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Finder(name, act))


class _Finder:
    """Leaves the finding to the others, which may ask it in turn."""

    def __init__(self, name: str, act: Callable[[Any], None]) -> None:
        self._name, self._act, self._is_asking = name, act, False

    def find_spec(self, name: str, *where: Any) -> ModuleSpec | None:
        if name != self._name or self._is_asking:
            return None
        self._is_asking = True
        try:
            spec: Any = next(
                filter(None, (it.find_spec(name, *where) for it in sys.meta_path)), None
            )
        finally:
            self._is_asking = False
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_act(module: Any) -> None:
                execute(module)
                # Some loaders serve many modules.
                if module.__name__ == name:
                    self._act(module)

            spec.loader.exec_module = execute_and_act
        return spec  # type: ignore[no-any-return]
