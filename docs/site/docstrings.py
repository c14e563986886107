"""A Griffe extension that completes the API reference without building the extension module.

The signatures of native names are in `_native.pyi`, and their docstrings are Rust doc comments.
"""

import re
from pathlib import Path

import griffe

RUST = Path(__file__).resolve().parents[2] / "crates/python/src"

# Classes that users get from calls but cannot import. docs/api names them as `tensorferry.Store`.
RETURNED = {"DeviceInterface", "MemoryStats", "Outputs", "Responses", "Stats", "Store"}

ITEM = re.compile(
    r"(?P<doc>(?:^ *///.*\n)*)"
    r"(?P<attributes>(?:^ *#\[(?:[^][]|\[[^]]*\])*\]\n)*)"
    r" *(?:pub(?:\(\w+\))? )?(?:unsafe )?(?:fn|struct) (?:r#)?(?P<name>\w+)",
    re.MULTILINE,
)
METHODS = re.compile(r"^#\[pymethods\]\nimpl (\w+) \{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
DOCTEST = re.compile(r"^>>> .*(?:\n.+)*", re.MULTILINE)


def python_name(item):
    renamed = re.search(r'\bname = "(\w+)"', item["attributes"])
    return renamed[1] if renamed else item["name"]


def doc_comment(item):
    return re.sub(r"^ */// ?", "", item["doc"], flags=re.MULTILINE)


def native_docstrings():
    """The doc comments of the extension module, by names such as `empty` and `Queue.put`."""
    source = "".join(file.read_text() for file in sorted(RUST.rglob("*.rs")))
    docstrings, classes = {}, {}
    for item in ITEM.finditer(source):
        if re.search(r"#\[py(class|function)", item["attributes"]):
            classes[item["name"]] = python_name(item)
            docstrings[python_name(item)] = doc_comment(item)
    for struct, body in METHODS.findall(source):
        for item in ITEM.finditer(body):
            docstrings[f"{classes[struct]}.{python_name(item)}"] = doc_comment(item)
    return docstrings


def walk(parent):
    for member in list(parent.members.values()):
        if not member.is_alias:
            yield member
            yield from walk(member)


def is_returned(member):
    if member.is_class and member.name == "Worker":  # Pools and the server have workers too.
        return "DeviceInterface" in member.parent.members
    return member.is_class and member.name in RETURNED


def add_native_docstrings(package):
    docstrings = native_docstrings()
    for member in walk(package["_native"]):
        name = member.path.removeprefix("tensorferry._native.")
        is_exported = name.partition(".")[0] in {*package.exports, *RETURNED}
        if docstrings.get(name):
            member.docstring = griffe.Docstring(docstrings[name], parent=member)
        elif is_exported and not member.name.startswith("_"):
            raise LookupError(f"found no doc comment for {name} in {RUST}")
        # The reference shows the arguments of `__init__`, which a native class lacks.
        if member.is_class and "__new__" in member.members:
            member.members["__init__"] = member.members["__new__"]


class Docstrings(griffe.Extension):
    def on_package(self, *, pkg, **_):
        if pkg.name == "tensorferry":
            add_native_docstrings(pkg)
            for member in filter(is_returned, list(walk(pkg))):
                member.members.pop("__init__", None)
                pkg.set_member(member.name, griffe.Alias(member.name, member))
        for member in walk(pkg):
            if docstring := member.docstring:
                docstring.value = DOCTEST.sub(r"```pycon\n\g<0>\n```", docstring.value)
