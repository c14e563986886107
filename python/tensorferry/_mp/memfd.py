"""Anonymous files in memory."""

import io
import os


def memory_file(name: str) -> io.BufferedRandom:
    """A new one, open for reading and writing."""
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create(name), "w+b")
    # conda's Pythons are built for a C library that had no such call, but run on one that has.
    import ctypes

    close_on_exec = 1
    fd = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), close_on_exec)
    if fd < 0:
        raise OSError(ctypes.get_errno(), f"memfd_create: {os.strerror(ctypes.get_errno())}")
    return open(fd, "w+b")
