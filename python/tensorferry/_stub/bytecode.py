"""Keeps a reloaded model from running the cached bytecode of its old source.

Python trusts its cache while a file's size and its time in whole seconds are the same. A quick
edit keeps both, and so does any edit of that size in an image whose files all have one date.
"""

import os
import sys
from importlib import machinery
from pathlib import Path


class Loader(machinery.SourceFileLoader):
    def path_stats(self, path: str) -> dict[str, int]:
        status = os.stat(path)
        # Python only compares this with what it stored. No tool can set it back.
        return {"mtime": status.st_ctime_ns, "size": status.st_size}


def keep_fresh(model_folder: Path) -> None:
    """For all that is imported from the folder, other than an environment inside it."""

    def finder(entry: str) -> machinery.FileFinder:
        path = Path(entry)
        if "site-packages" in path.parts or not (
            path.is_relative_to(model_folder) and path.is_dir()
        ):
            raise ImportError
        return machinery.FileFinder(
            entry,
            (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
            (Loader, machinery.SOURCE_SUFFIXES),
            (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
        )

    sys.path_hooks.insert(0, finder)
