"""The script that makes any Python a worker: `python boot.py SERVER_PID NAME`, or `... check`.

A model's own environment need not have tensorferry. It is shown our own packages, and nothing else
of the folder that they are installed in. This file keeps to syntax that old Pythons can parse, so
that they can be told that they are too old.
"""

import os
import sys

PACKAGES = ("tensorferry", "triton_python_backend_utils", "c_python_backend_utils")
HERE = os.path.dirname(os.path.abspath(__file__))


class OurPackages:
    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> object:
        if name not in PACKAGES:
            return None
        from importlib.machinery import PathFinder

        return PathFinder.find_spec(name, [os.path.dirname(os.path.dirname(HERE))])


def check() -> None:
    """Exits with the reason if this environment cannot run a worker."""
    try:
        import numpy
    except ImportError as error:
        sys.exit(
            "it has no NumPy (" + str(error).strip().splitlines()[-1] + "); install numpy there"
        )
    if tuple(map(int, numpy.__version__.split(".")[:2])) < (1, 26):
        sys.exit("its NumPy " + numpy.__version__ + " is too old; 1.26 or later is needed")
    __import__("triton_python_backend_utils")


def main() -> None:
    if sys.hexversion < 0x030B0000:
        sys.exit("its Python " + sys.version.split()[0] + " is too old; 3.11 or later is needed")
    if sys.argv[1:] == ["check"]:
        return check()
    from tensorferry._stub.worker import work

    return work(server=int(sys.argv[1]), name=sys.argv[2])


# Also run by the children that a model starts with multiprocessing's spawn, which need it too.
if __name__ in ("__main__", "__mp_main__"):
    sys.path[:] = [path for path in sys.path if os.path.realpath(path) != os.path.realpath(HERE)]
    sys.meta_path.insert(0, OurPackages)  # type: ignore[arg-type]
if __name__ == "__main__":
    main()
