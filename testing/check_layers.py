"""Fails on an import against the layers of a crate or of the Python package.

The layers are read from the table headed `| Layer |` in the doc of `lib.rs` or `__init__.py`. The
first cell of each row names folders or files, which may import only from the rows above theirs.
The root file comes last, unless a row names it. What is called `tests` is outside the layers.
"""

import ast
import re
import sys
from collections.abc import Iterator
from pathlib import Path

# The line of an import, and the path that it names, from the root of its crate or package.
Imports = Iterator[tuple[int, list[str]]]

# The crates of one file. Any other fails without a table, so a lost table cannot end the check.
FLAT = {"abi", "tensorferry"}

RUST_TOKEN = re.compile(
    r"""//[^\n]* | /\*.*?\*/ | \b[bc]?r(\#*)".*?"\1 | "(?:\\.|[^"\\])*" | '(?:\\.|[^'\\])'
        | pub\((?:crate|super|self)\) | (?P<code> \w+ | :: | \S )""",
    re.DOTALL | re.VERBOSE,
)


def read_layers(root: Path) -> dict[str, int]:
    """The row of each name in the table. Empty if there is no table."""
    text = re.sub(r"(?m)^//! ?", "", root.read_text())
    table = re.search(r"(?m)^\| Layer +\|.*\n(\|.*\n)+", text)
    cells = [row.split("|")[1] for row in table[0].splitlines()] if table else []
    return {name: row for row, cell in enumerate(cells) for name in re.findall(r"`(\w+)", cell)}


def rust_paths(tokens: list[str], at: int, path: list[str]) -> tuple[list[list[str]], int]:
    """Expands the path or group that starts at a token. Also returns where it ends."""
    if tokens[at] == "{":
        paths = []
        while tokens[at] != "}" and tokens[at + 1] != "}":
            found, at = rust_paths(tokens, at + 1, path)
            paths += found
            at += 2 * (tokens[at] == "as")
        return paths, at + 1 + (tokens[at] != "}")
    path = {"crate": [], "super": path[:-1], "self": path}.get(tokens[at], [*path, tokens[at]])
    if tokens[at + 1] == "::":
        return rust_paths(tokens, at + 2, path)
    return [path], at + 1


def rust_imports(text: str, module: list[str]) -> Imports:
    matches = [match for match in RUST_TOKEN.finditer(text) if match["code"]]
    tokens = [match["code"] for match in matches]
    scopes = [module]  # One for each open brace, since an inline `mod` changes what `super` is.
    at = 0
    while at < len(tokens):
        token = tokens[at]
        if token in ("crate", "super", "self") and tokens[at + 1] in ("::", "as"):
            line = text.count("\n", 0, matches[at].start()) + 1
            paths, at = rust_paths(tokens, at, scopes[-1])
            yield from ((line, path) for path in paths)
            continue
        if token == "{":
            scopes.append([*scopes[-1], tokens[at - 1]] if tokens[at - 2] == "mod" else scopes[-1])
        elif token == "}":
            scopes.pop()
        at += 1


def python_imports(text: str, package: list[str]) -> Imports:
    for node in ast.walk(ast.parse(text)):
        match node:
            case ast.Import(names):
                paths = [alias.name.split(".") for alias in names]
            case ast.ImportFrom(module, names, level):
                start = package[: len(package) + 1 - level] if level else []
                start += module.split(".") if module else []
                paths = [[*start, alias.name] for alias in names]
            case ast.Call(function, [ast.Constant(str(name)), *_]):
                imports = ast.unparse(function).endswith(("import_module", "__import__"))
                paths = [name.split(".")] if imports else []
            case _:
                continue
        yield from ((node.lineno, path[1:]) for path in paths if path[0] == package[0])


def imports_of(file: Path, folder: Path) -> Imports:
    *parents, name = file.relative_to(folder).with_suffix("").parts
    if file.suffix != ".rs":
        return python_imports(file.read_text(), [folder.name, *parents])
    return rust_imports(file.read_text(), parents if name in ("lib", "mod") else [*parents, name])


def reexports(root: Path) -> dict[str, str]:
    """The layer of each name that a crate's root passes on, or that a layer exports as a macro."""
    if root.suffix != ".rs":
        return {}
    uses = re.findall(r"(?m)^pub use (\w+)::([^;]+);", root.read_text())
    names = {name: layer for layer, rest in uses for name in re.findall(r"(\w+)\b(?!::)", rest)}
    for file in root.parent.rglob("*.rs"):
        for name in re.findall(r"#\[macro_export]\s+macro_rules! (\w+)", file.read_text()):
            names[name] = Path(file.relative_to(root.parent).parts[0]).stem
    return names


def violations(root: Path) -> Iterator[str]:
    folder = root.parent
    if not (rows := read_layers(root)):
        yield f"{root}: its doc has no table headed `| Layer |`"
        return
    layers = {root.stem: sys.maxsize} | rows
    files = sorted(file for file in folder.rglob("*") if file.suffix in (".rs", ".py", ".pyi"))
    layer_of = {file: Path(file.relative_to(folder).parts[0]).stem for file in files}
    exported = reexports(root)
    for name in sorted(layers.keys() - layer_of.values()):
        yield f"{root}: the table names `{name}`, which does not exist"
    for file, layer in layer_of.items():
        if "tests" in file.relative_to(folder).with_suffix("").parts:
            continue
        if layer not in layers:
            yield f"{file}: `{layer}` is in no row of the table in {root.name}"
            continue
        for line, path in imports_of(file, folder):
            # Any other name is one that the root file defines.
            name = path[0] if path else ""
            target = name if name in layers else exported.get(name, root.stem)
            if target != layer and layers[target] >= layers[layer] and path[:1] != ["tests"]:
                named = ("::" if file.suffix == ".rs" else ".").join(path)
                yield f"{file}:{line}: `{layer}` may not import from `{target}` ({named})"


def is_flat(root: Path) -> bool:
    return root.suffix == ".rs" and root.parent.parent.name in FLAT and not read_layers(root)


def main(roots: list[Path]) -> int:
    layered = [root for root in roots if not is_flat(root)]
    found = [violation for root in layered for violation in violations(root)]
    print(*found, f"Checked the layers of {', '.join(map(str, layered))}.", sep="\n")
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main([Path(argument) for argument in sys.argv[1:]]))
