"""Hosts that differ from a developer's: locked memory, sandboxes, small containers, plain users."""

import errno
import os
import platform
import subprocess
import uuid

import pytest
from support import MIB, run_python

PRELUDE = """
    import ctypes, os, resource, struct, numpy as np, tensorferry as ferry
    MIB, libc = 1 << 20, ctypes.CDLL(None, use_errno=True)

    def status(field):
        with open("/proc/self/status") as lines:
            return next(int(it.split()[1]) for it in lines if it.startswith(field)) * 1024

    def backed():
        "The bytes of memory that the only arena's file takes."
        for number in range(3, 64):
            if os.path.exists(path := f"/proc/self/fd/{number}"):
                if "tensorferry" in os.readlink(path):
                    return os.stat(path).st_blocks * 512

    def refuse(call, code, argument=0, value=None):
        "Has the kernel refuse a system call, or only if one of its arguments has a value."
        load, jump_if, answer, allow, fail = 0x20, 0x15, 0x06, 0x7FFF0000, 0x50000 + code
        test = [] if value is None else [(load, 0, 0, 16 + 8 * argument), (jump_if, 0, 1, value)]
        steps = [(load, 0, 0, 0), (jump_if, 0, len(test) + 1, call), *test]
        steps += [(answer, 0, 0, fail), (answer, 0, 0, allow)]
        program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *it) for it in steps))
        no_new_privileges, seccomp, zero = 38, 22, ctypes.c_long(0)
        assert libc.prctl(no_new_privileges, ctypes.c_long(1), zero, zero, zero) == 0
        described = struct.pack("HP", len(steps), ctypes.addressof(program))
        assert libc.prctl(seccomp, ctypes.c_long(2), described) == 0

    def fragment(arena):
        "Returns a quarter of the arena, in blocks between which no larger one fits."
        blocks = [ferry.empty(MIB, "uint8", arena=arena) for _ in range(60)]
        return [np.from_dlpack(it.copy_(np.full(MIB, 7, "u1"))) for it in blocks[::4]]
"""

MADVISE, FALLOCATE, FCNTL = {"x86_64": (28, 285, 72), "aarch64": (233, 47, 25)}[platform.machine()]
MADV_REMOVE, F_OFD_SETLK, MCL_CURRENT, MCL_FUTURE, MCL_ONFAULT = 9, 37, 1, 2, 4

as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root may do this")


def run(program, **options):
    return run_python(PRELUDE + program.replace("\n    ", "\n"), **options)


def in_a_namespace(*flags):
    command = ["unshare", *flags]
    if subprocess.run([*command, "true"], stderr=subprocess.DEVNULL).returncode:
        pytest.skip("this system gives no user namespace")
    return command


def as_an_ordinary_user():
    """Unlike another id, this leaves the interpreter readable wherever it is."""
    return in_a_namespace("--map-user=1000") if os.geteuid() == 0 else []


@as_root
def test_locked_pages_are_given_back_to_make_room():
    run(f"""
        arena = ferry.Arena(64 * MIB)
        assert libc.mlockall({MCL_CURRENT | MCL_ONFAULT}) == 0
        kept = fragment(arena)
        ferry.empty(30 * MIB, "uint8", arena=arena).numpy()[:] = 1
        assert all((it == 7).all() for it in kept) and backed() < 50 * MIB
    """)


def test_an_arena_makes_room_where_no_page_can_be_given_back():
    run(f"""
        refuse({MADVISE}, {errno.ENOSYS}, 2, {MADV_REMOVE})
        refuse({FALLOCATE}, {errno.EOPNOTSUPP})
        arena = ferry.Arena(64 * MIB)
        for _ in range(20):
            kept = fragment(arena)
            ferry.empty(30 * MIB, "uint8", arena=arena).numpy()[:] = 1
            assert all((it == 7).all() for it in kept)
            del kept
        # The manual's bound. How near it comes depends on when the janitor runs.
        assert 64 * MIB < backed() < 4 * 64 * MIB + MIB
    """)


@pytest.mark.parametrize("is_limited", [pytest.param(False, marks=as_root), True])
def test_after_mlockall_an_arena_takes_only_what_is_used(is_limited):
    """An ordinary user's `ulimit -l` is less than the arena. A larger copy would start a thread,
    whose stack and heap count as locked."""
    program = f"""
        array, small = np.ones(3 * MIB, "u1"), np.ones(MIB // 8, "u1")
        assert libc.mlockall({MCL_FUTURE}) == 0
        q = ferry.Queue(arena=ferry.Arena(64 * MIB))
        q.put(small)
        q.arena.store.put("key", array)
        held = q.get(), q.arena.store.get("key")
        assert backed() < 5 * MIB and held[0].all() and held[1].all()
        assert status("VmLck") < 2 * MIB
    """
    run(program, prefix=as_an_ordinary_user() if is_limited else [])


def test_a_kernel_without_the_locks_is_named():
    said = run(f"""
        arena = ferry.Arena()
        refuse({FCNTL}, {errno.EINVAL}, 1, {F_OFD_SETLK})
        for call in (ferry.Arena, lambda: arena.store.get_or_create("key", list)):
            try:
                call()
            except OSError as error:
                print(error.errno, error)
    """)
    assert ["F_OFD_SETLK" in it and it.startswith("22 ") for it in said.splitlines()] == [True] * 2


def test_a_stored_tensor_that_ulimit_d_has_no_room_for_names_that_setting():
    said = run("""
        store = ferry.Arena(256 * MIB).store
        store.put("key", np.ones(100 * MIB, "u1"))
        resource.setrlimit(resource.RLIMIT_DATA, (status("VmData") + 150 * MIB,) * 2)
        first = store.get("key")
        try:
            store.get("key")
        except MemoryError as error:
            print(error)
        del first
        assert store.get("key")[-1] == 1
    """)
    assert "100.0 MiB" in said and "ulimit -d" in said


def test_starting_children_waits_for_earlier_ones_to_take_their_descriptors():
    """The kernel counts them over all of a user's processes, and does not limit root."""
    program = """
        import socket, threading, time
        from tensorferry._native import Ticket
        if os.geteuid() == 0:
            os.setuid(61_000 + os.getpid() % 1000)
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        arena, tickets, line = ferry.Arena(MIB), [], socket.socketpair()
        try:
            while True:
                tickets.append(Ticket(arena))
        except OSError as error:
            print(error)
        socket.send_fds(line[0], [b"as the fork server does"], [0, 1, 2])
        threading.Timer(0.1, tickets.clear).start()
        Ticket(arena)
    """
    assert "ulimit -n" in run(program)


@as_root
@pytest.mark.parametrize("has_keeper", [False, True])
def test_a_daemon_that_has_dropped_root_admits_its_present_user_alone(has_keeper):
    said = run(f"""
        import encodings.idna, socket
        def open_as(user):
            "In a child that was forked before there was an arena."
            go, wait = socket.socketpair()
            if (child := os.fork()) == 0:
                os.setuid(user)
                wait.recv(1)
                try:
                    arena = ferry.Arena.open(name, create=False)
                    print(arena.limit // MIB, flush=True)
                except PermissionError as error:
                    print(error, flush=True)
                os._exit(0)
            return lambda: (go.send(b"x"), os.waitpid(child, 0))

        name = "{uuid.uuid4().hex}"
        ferry.Arena.open(name + "-imports", linger=0)
        callers = [open_as(61_001), open_as(61_002)]
        arena = ferry.Arena.open(name, limit=8 * MIB, linger={int(has_keeper)})
        arena.store.put("key", 1)
        os.setuid(61_001)
        for call in callers:
            call()
    """).splitlines()
    assert said[0] == "8" and "belongs to user 0" in said[1]


def with_cgroup(**files):
    """A prefix for a command that sees a control group with these files, which limit nothing."""
    folder = "/sys/fs/cgroup"
    steps = [f"mount -t tmpfs none {folder}", f"ln -s . {folder}/memory"]
    steps += [f"echo {text} > {folder}/memory.{name}" for name, text in files.items()]
    return [*in_a_namespace("-rm"), "sh", "-c", " && ".join([*steps, '"$@"']), "-"]


def test_memory_high_lowers_the_default_limit():
    prefix = with_cgroup(max="max", high=200 * MIB)
    assert run("\n        print(ferry.Arena().limit // MIB)", prefix=prefix) == "100\n"


def test_a_small_container_gets_an_error_for_pages_that_it_cannot_pay_for():
    program = """
        arena = ferry.Arena(1024 * MIB)
        def charge():
            with open("/sys/fs/cgroup/memory.stat", "w") as stat:
                stat.write(f"anon {20 * MIB}\\nshmem {backed()}\\n")
        charge()
        for _ in range(2):
            try:
                ferry.empty(200 * MIB, "uint8", arena=arena)
            except MemoryError as error:
                print(error)
        assert backed() < MIB and arena.stats().reserved_bytes < MIB
        # What is free is given back before the group is asked for the last time.
        first, last = (ferry.empty(it * MIB, "uint8", arena=arena) for it in (50, 1))
        del first
        charge()
        try:
            ferry.empty(60 * MIB, "uint8", arena=arena)
        except MemoryError:
            charge()
        assert backed() < 2 * MIB
        ferry.empty(60 * MIB, "uint8", arena=arena)
    """
    said = run(program, prefix=with_cgroup(**{"max": 100 * MIB, "swap.max": 0})).splitlines()
    assert ["200.0 MiB" in it and "cgroup" in it for it in said] == [True] * 2
