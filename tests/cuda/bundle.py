"""Tests and measures tensorferry on a real GPU, offline. It takes Python with NumPy and torch, and
uses CuPy if that is there. It installs nothing. The wheel must lie beside this file."""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path
from xml.etree import ElementTree

PYTEST = ["-m", "pytest", "-p", "pytest_timeout", "--device=cuda", "--timeout=90", "--tb=short"]
# A part that runs out of time or crashes has then still named each test and its outcome.
PYTEST += ["-v", "-ra", "--continue-on-collection-errors", "--junitxml=report.xml"]
FACTS, TORCH = "tests/cuda/test_cuda_facts.py", "tests/cuda/test_cuda_torch.py"
SERVING, MODELS = "tests/cuda/test_cuda_torch_serving.py", "tests/cuda/test_cuda_model_backends.py"

# Each part's share of the time, and the arguments of its interpreter.
PARTS = {
    "devices": (1, ["-m", "tensorferry", "devices"]),
    "doctor": (2, ["-m", "tensorferry", "doctor"]),
    "facts": (4, [*PYTEST, FACTS]),
    "conformance": (2, ["-m", "tensorferry", "check-plugin", "cuda"]),
    "cuda": (
        8,
        [*PYTEST, "tests/cuda", *(f"--ignore={it}" for it in (FACTS, TORCH, SERVING, MODELS))],
    ),
    "portable": (10, [*PYTEST, "tests/portable"]),
    "torch": (6, [*PYTEST, TORCH]),
    "serving": (4, [*PYTEST, SERVING]),
    "models": (4, [*PYTEST, MODELS]),
    "bench": (6, ["benches/gpu.py"]),
}


def unpack(bundle: Path, root: Path) -> dict[str, str]:
    """Returns the environment in which the parts run."""
    wheels = list(bundle.parent.glob("tensorferry-*.whl"))
    if len(wheels) != 1:
        sys.exit(f"{bundle.parent} must have one tensorferry wheel, and has {len(wheels)}")
    for archive, folder in ((bundle, root), (wheels[0], root / "site")):
        with zipfile.ZipFile(archive) as files:
            files.extractall(folder)
    return {
        "TENSORFERRY_TEST_DRIVER": "real",
        # Streams that share a hardware queue would be held back together.
        "CUDA_DEVICE_MAX_CONNECTIONS": "32",
        **os.environ,
        "PYTHONPATH": os.pathsep.join(filter(None, [str(root / "site"), os.getenv("PYTHONPATH")])),
        "PYTHONUNBUFFERED": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }


def run(arguments: list[str], root: Path, environment: dict[str, str], seconds: float) -> str:
    """Runs one part, ends whatever it left running, and gives the verdict."""
    command = [sys.executable, *arguments]
    with subprocess.Popen(command, cwd=root, env=environment, process_group=0) as part:
        try:
            return "passed" if part.wait(seconds) == 0 else "FAILED"
        except subprocess.TimeoutExpired:
            # pytest then reports the failures that it has so far.
            part.send_signal(signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                part.wait(3)
            return "OUT OF TIME"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(part.pid, signal.SIGKILL)


def skips(folder: str) -> str:
    """What the latest part left untested, which its verdict does not show."""
    if not (report := Path(folder, "report.xml")).exists():
        return ""
    count = len(ElementTree.parse(report).findall(".//skipped"))
    report.unlink()
    return f", {count} skipped" if count else ""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    kinds = f"{', '.join(PARTS)} (by default, all of these), or a pytest path under tests/"
    parser.add_argument("parts", nargs="*", metavar="part", help=kinds)
    parser.add_argument("--seconds", type=float, default=520, help="the limit for all together")
    options = parser.parse_args()
    names = options.parts or list(PARTS)
    if unknown := [it for it in names if it not in PARTS and not it.startswith("tests/")]:
        parser.error(f"no part is named {', '.join(unknown)}")
    parts = [(name, *PARTS.get(name, (6, [*PYTEST, name]))) for name in names]
    deadline, verdicts = time.monotonic() + options.seconds, []
    with tempfile.TemporaryDirectory() as folder:
        environment = unpack(Path(__file__).resolve().parent, Path(folder))
        for index, (name, share, arguments) in enumerate(parts):
            print(f"\n==== {name}", flush=True)
            started = time.monotonic()
            # A part may take up to twice its share of what is left, so a hang starves no other.
            fraction = 2 * share / (share + sum(part[1] for part in parts[index:]))
            verdict = run(arguments, Path(folder), environment, (deadline - started) * fraction)
            verdicts.append((name, verdict, f"{time.monotonic() - started:.0f} s{skips(folder)}"))
    print()
    for name, verdict, details in verdicts:
        print(f"{verdict:12}{name} ({details})")
    return any(verdict != "passed" for _, verdict, _ in verdicts)


if __name__ == "__main__":
    sys.exit(main())
