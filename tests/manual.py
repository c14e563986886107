"""The code blocks of the README and the manual, run as a reader would run them.

A page's `python` blocks run as one program, and its `sh` blocks run in order in an empty folder.
Words after a block's language change that:

- `needs="ray"`: the block takes more than the package, so another test runs it.
- `file="train.py"`: the reader saves the block under that name, for the commands that follow.
- `output`: the commands of the block before it must print this text.
"""

import contextlib
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from PIL import Image
from support import ROOT, TIMEOUT, require
from support.serving import Server

PAGES = sorted([*ROOT.glob("README.md"), *ROOT.glob("CONTRIBUTING.md"), *ROOT.glob("docs/**/*.md")])
FENCE = re.compile(r"^```(\w*)([^\n]*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
PORTS = {"http": 8000, "grpc": 8001, "metrics": 8002}


class Block(NamedTuple):
    language: str
    code: str
    needs: str | None
    file: str | None
    is_output: bool


def blocks(page):
    for language, words, code in FENCE.findall(page.read_text()):
        named = dict(re.findall(r'(\w+)="(.*?)"', words))
        yield Block(language, code, named.get("needs"), named.get("file"), words == " output")


def runnable(page, language):
    return [it for it in blocks(page) if it.language == language and not it.file]


def pages(language, needs=None):
    return [it for it in PAGES if any(block.needs == needs for block in runnable(it, language))]


def code(page, language, having):
    return "".join(it.code for it in runnable(page, language) if it.needs in (None, *having))


def run_python(page, folder, having=()):
    """A page's blocks are one program."""
    (program := folder / "page.py").write_text(code(page, "python", having))
    subprocess.run([sys.executable, program], cwd=ROOT, check=True, timeout=2 * TIMEOUT)


def commands(script):
    """Splits at the line ends that are neither escaped nor inside quotes."""
    command = ""
    for line in script.replace("\\\n", "").splitlines(keepends=True):
        command += line
        try:
            words = shlex.split(command, comments=True)
        except ValueError:
            continue
        yield command, words
        command = ""
    assert not command, "a quote is not closed"


def with_real_ports(text, server):
    for service, port in PORTS.items() if server else ():
        text = text.replace(f"localhost:{port}", getattr(server, service))
    assert not re.search(r"localhost:800\d\b", text), "the page has started no server"
    return text


def run_command(command):
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    environment["OMP_NUM_THREADS"] = "1"
    command = re.sub(r"^pip install ", "pip install --no-index ", command)
    # `make test` would come back here, and curl takes any status for a success.
    command = re.sub(r"^make ", "make --dry-run ", command).replace("curl ", "curl --fail ")
    options = {"env": environment, "stdout": subprocess.PIPE, "text": True, "timeout": 2 * TIMEOUT}
    done = subprocess.run(["bash", "-ec", command], **options)
    assert done.returncode == 0, command + done.stdout
    return done.stdout


def run_shell(page, folder, having=()):
    """A server stays up until the next one starts, on free ports in place of its usual ones."""
    for name in ("Makefile", "examples", "include", "pyproject.toml"):
        (folder / name).symlink_to(ROOT / name)
    Image.radial_gradient("L").save(folder / "photo.jpg")
    server, printed = None, ""
    with contextlib.ExitStack() as running, contextlib.chdir(folder):
        for block in blocks(page):
            if block.file:
                Path(block.file).write_text(with_real_ports(block.code, server))
            elif block.is_output:
                assert block.code.strip() in printed, printed
            elif block.language == "sh" and block.needs in (None, *having):
                printed = ""
                for command, words in commands(block.code):
                    if words[:2] == ["tensorferry", "serve"] or "--serve" in words:
                        running.close()
                        ports = [f"--{it}-port=0" for it in PORTS]
                        started = Server([sys.executable, "-m", *words, *ports], folder / "log")
                        server = running.enter_context(started)
                        continue
                    if words[:1] in (["curl"], ["openssl"]):
                        require(words[0])
                    printed += run_command(with_real_ports(command, server))
