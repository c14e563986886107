"""What can be told of a model's code without running it, for `tensorferry check-models`."""

import ast
import re
import sys
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

from tensorferry._stub import setup
from tensorferry._stub.execution import PlainError

BUILT_IN = Path(__file__).with_name("backends")


class Unexecuted:
    """Stands in for a model whose code must not run."""

    def execute(self, requests: object) -> None:
        raise NotImplementedError


def inspect_model() -> type | None:
    """Raises what a load would. Returns the class to load, or `None` if its own is harmless."""
    file = Path(setup.current.file)
    if not file.is_relative_to(BUILT_IN):
        _check_class(file, _check_source(file, set()))
    elif file.parent.name == "onnxruntime":
        # A graph is data.
        return None
    else:
        framework = "torch" if file.parent.name == "pytorch" else file.parent.name
        if find_spec(framework) is None:
            raise PlainError(f"it needs {framework}; run `pip install 'tensorferry[{framework}]'`")
        if (model := Path(setup.current.model_file)).suffix == ".py":
            _check_source(model, set())
        elif framework == "torch":
            from tensorferry._stub.backends.pytorch.model import runner_class

            runner_class(model)
        elif not any(model.glob("saved_model.pb*")):
            raise PlainError(f"{model} has no saved_model.pb")
    return Unexecuted


def _check_source(file: Path, seen: set[Path]) -> ast.Module:
    """Compiles a file, and looks for what it imports. The model's own modules are checked too."""
    seen.add(file)
    try:
        tree = ast.parse(file.read_bytes(), file)
        compile(tree, file, "exec", dont_inherit=True)
    except (SyntaxError, ValueError) as error:
        raise PlainError(f"{file}: {type(error).__name__}: {error}") from None
    for line, name, level, members in _imports(tree):
        top, *rest = name.split(".")
        if level:
            package = file.parents[level - 1] / top
        elif top in sys.modules:
            continue
        elif (spec := find_spec(top)) is None:
            raise PlainError(f"{file}:{line}: {sys.executable} has no module named {top!r}")
        else:
            places = spec.submodule_search_locations or [(spec.origin or "").removesuffix(".py")]
            package = Path(next(iter(places)))
        folder = Path(setup.current.version_folder).parent
        if not package.is_relative_to(folder) or "site-packages" in package.parts:
            continue
        module = package.joinpath(*rest)
        if not (module.exists() or any(module.parent.glob(f"{module.name}.*"))):
            raise PlainError(f"{file}:{line}: there is no module named {'.' * level + name!r}")
        for path in (package, module, *(module / it for it in members)):
            for source in (path / "__init__.py", Path(f"{path}.py")):
                if source.is_file() and source not in seen:
                    _check_source(source, seen)
    return tree


def _imports(tree: ast.Module) -> Iterator[tuple[int, str, int, list[str]]]:
    """The line, module, leading dots and members of each import that is certain to run, until the
    code may have changed where Python looks."""
    for statement in tree.body:
        match statement:
            case ast.Import(names):
                yield from ((statement.lineno, it.name, 0, []) for it in names)
            case ast.ImportFrom(module, names, level):
                yield statement.lineno, module or "", level, [it.name for it in names]
            case ast.ClassDef() | ast.FunctionDef():
                pass
            case _ if re.search(
                r"sys\.path|path\.(append|insert|extend)|addsitedir", ast.unparse(statement)
            ):
                return


def _check_class(file: Path, tree: ast.Module) -> None:
    source = ast.unparse(tree)
    if "TritonPythonModel" not in source and "import *" not in source:
        raise PlainError(f"{file} has no class TritonPythonModel")
    for node in tree.body:
        match node:
            case ast.ClassDef("TritonPythonModel", bases=[], decorator_list=[]):
                is_assigned = re.search(r"\bexecute *=|setattr", source)
                if not (
                    is_assigned or any(getattr(it, "name", "") == "execute" for it in node.body)
                ):
                    raise PlainError(f"{file}: its class TritonPythonModel has no execute")
