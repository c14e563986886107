"""What can be told of a model's code without running it, for `tensorferry check-models`."""

import ast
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
    for line, name in _imports(tree):
        spec = None if name in sys.modules else find_spec(name)
        if spec is None and name not in sys.modules:
            raise PlainError(f"{file}:{line}: {sys.executable} has no module named {name!r}")
        origin = Path(spec.origin or "") if spec else file
        is_own = origin.is_relative_to(Path(setup.current.version_folder).parent)
        if (
            is_own
            and origin.suffix == ".py"
            and origin not in seen
            and "site-packages" not in origin.parts
        ):
            _check_source(origin, seen)
    return tree


def _imports(tree: ast.Module) -> Iterator[tuple[int, str]]:
    """The packages that are certain to be imported, until the code changes where Python looks."""
    for statement in tree.body:
        match statement:
            case ast.Import(names):
                yield from ((statement.lineno, it.name.partition(".")[0]) for it in names)
            case ast.ImportFrom(str(module), level=0):
                yield statement.lineno, module.partition(".")[0]
            case ast.ClassDef() | ast.FunctionDef():
                pass
            case _ if any(it in ast.unparse(statement) for it in ("sys.path", "addsitedir")):
                return


def _check_class(file: Path, tree: ast.Module) -> None:
    source = ast.unparse(tree)
    if "TritonPythonModel" not in source and "import *" not in source:
        raise PlainError(f"{file} has no class TritonPythonModel")
    for node in tree.body:
        is_whole = isinstance(node, ast.ClassDef) and not (node.bases or node.decorator_list)
        if (
            is_whole
            and getattr(node, "name", "") == "TritonPythonModel"
            and "execute" not in source
        ):
            raise PlainError(f"{file}: its class TritonPythonModel has no execute")
