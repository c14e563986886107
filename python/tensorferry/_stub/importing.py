"""Importing a model's code, or its backend's, by path."""

import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType

from tensorferry._stub import bytecode


def import_file(folder: Path, file: Path) -> ModuleType:
    """Each folder on the way is a package. Its name may have dots, so none is searched for."""
    name, path = "", folder.parent
    for part in file.relative_to(folder.parent).parts:
        parent, path = name, path / part
        child = (part.removesuffix(".py") if path == file else part).replace(".", "_")
        name = f"{parent}.{child}" if parent else child
        # A package's `__init__` may have imported it.
        if name not in sys.modules:
            import_as(name, path if path == file else path / "__init__.py", is_package=path != file)
            if parent:
                setattr(sys.modules[parent], child, sys.modules[name])
    return sys.modules[name]


def import_as(name: str, file: Path, is_package: bool = False) -> ModuleType:
    loader = bytecode.Loader(name, str(file))
    spec = spec_from_file_location(name, file, loader=loader) if file.is_file() else None
    spec = spec or ModuleSpec(name, None)
    if is_package:
        spec.submodule_search_locations = [str(file.parent)]
    sys.modules[name] = module_from_spec(spec)
    if file.is_file():
        loader.exec_module(sys.modules[name])
    return sys.modules[name]
