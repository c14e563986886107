"""`Arena.open` between processes that know nothing of each other but a name."""

import ctypes
import multiprocessing
import os
import queue
import signal
import socket
import subprocess
import sys
import textwrap
import threading
import uuid
from pathlib import Path

import numpy as np
import pytest
from support import MIB, TIMEOUT, descriptors, eventually, finish, run_python, start

import tensorferry as ferry


@pytest.fixture(params=["name", "path"])
def name(request, tmp_path):
    if request.param == "name":
        return f"test {uuid.uuid4()} é"
    (volume := tmp_path / ("longer than a socket's address " * 4)).mkdir()
    return str(volume / "arena")


@pytest.fixture
def stranger(name):
    """Starts a program that has opened the arena, and that runs `program` and then waits."""
    programs = []

    def stranger(program=""):
        source = "import sys, tensorferry as ferry; arena = ferry.Arena.open(sys.argv[1])\n"
        source += textwrap.dedent(program) + "\nprint(flush=True); sys.stdin.read()"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        programs.append(subprocess.Popen([sys.executable, "-c", source, name], **pipes))
        assert programs[-1].stdout.readline() == b"\n"
        return programs[-1]

    yield stranger
    for program in programs:
        with program:
            program.kill()


def end(program):
    program.kill()
    program.wait()


def stop(program):
    program.send_signal(signal.SIGSTOP)
    os.waitpid(program.pid, os.WUNTRACED)


def test_a_message_waits_for_a_reader_that_starts_after_its_creator_is_gone(name, stranger):
    creator = stranger("arena.queue('frames').put(ferry.empty(4, 'uint8', arena=arena))")
    heir = stranger()
    end(creator)
    arena = ferry.Arena.open(name, create=False)
    end(heir)
    assert arena.queue("frames").get(timeout=TIMEOUT).shape == (4,)
    assert (arena.stats().members, arena.stats().copied_bytes) == (1, 0)
    stranger("arena.queue('frames').put('from a third')")
    assert arena.queue("frames").get_nowait() == "from a third"


def test_the_name_is_free_and_the_arena_new_once_every_member_is_gone(name, stranger):
    end(stranger("ferry.Arena.open(sys.argv[1], linger=0).store.put('old', 1)"))
    with pytest.raises(FileNotFoundError, match="no arena is named") as missing:
        ferry.Arena.open(name, create=False)
    assert isinstance(missing.value, ferry.Error)
    assert ferry.Arena.open(name).store.keys() == []


def test_leaving_frees_the_name_the_descriptors_and_the_thread(name, no_gc):
    before = (descriptors(), len(os.listdir("/proc/self/task")))
    for _ in range(200):
        arena = ferry.Arena.open(name, limit=MIB)
        assert ferry.Arena.open(name, limit=2 * MIB) == arena
        assert arena.limit == MIB
        del arena
        with pytest.raises(FileNotFoundError):
            ferry.Arena.open(name, create=False)
    eventually(lambda: descriptors() <= before[0])
    eventually(lambda: len(os.listdir("/proc/self/task")) <= before[1])


def test_a_program_that_closes_every_descriptor_leaves_the_door_to_the_others(name, stranger):
    arena = ferry.Arena.open(name)
    arena.store.put("mark", 1)
    stranger("import os; os.closerange(3, 1024)")
    assert ferry.Arena.open(name) == arena
    stranger("assert arena.store.get('mark') == 1")


def test_opening_leaves_the_default_arena_alone(name):
    default = ferry.default_arena()
    assert ferry.Arena.open(name) != default == ferry.default_arena()


def test_an_arena_that_exists_can_be_given_a_name(arena):
    arena.store.put("mark", np.arange(3))
    name = arena._listen()
    assert arena._listen() == name != ferry.Arena()._listen()
    run_python(f"""
        import tensorferry as ferry
        arena = ferry.Arena.open({name!r}, create=False)
        assert (arena.store.get("mark").sum(), arena._listen()) == (3, {name!r})
    """)


def _race(name, rounds, barrier, counts):
    for number in range(rounds):
        barrier.wait()
        arena = ferry.Arena.open(name)
        arena.queue(f"round {number}").put(None)
        barrier.wait()
        counts.put(arena.queue(f"round {number}").qsize())
        barrier.wait()
        del arena


def test_many_creating_at_once_get_one_arena(name, q):
    barrier = multiprocessing.get_context("fork").Barrier(5, timeout=TIMEOUT)
    racers = [start("fork", _race, name, 25, barrier, q) for _ in range(5)]
    assert {q.get(timeout=TIMEOUT) for _ in range(125)} == {5}
    for racer in racers:
        finish(racer)


def test_a_stopped_member_delays_nobody_while_another_runs(name, stranger):
    stop(creator := stranger("ferry.Arena.open(sys.argv[1], linger=0).store.put('mark', 1)"))
    # With every member stopped there is nobody to answer, and no second arena is made.
    opened = queue.SimpleQueue()
    threading.Thread(target=lambda: opened.put(ferry.Arena.open(name))).start()
    with pytest.raises(queue.Empty):
        opened.get(timeout=0.4)
    creator.send_signal(signal.SIGCONT)
    arena = opened.get(timeout=TIMEOUT)
    assert arena.store.get("mark") == 1
    stop(stranger())
    stranger("assert arena.store.get('mark') == 1")


def _outlive(arena, ready):
    ready.put(None)
    arena.queue("orders").get(timeout=TIMEOUT)


def test_a_child_keeps_the_name_and_answers_after_its_parent_has_left(name, method, q, no_gc):
    arena = ferry.Arena.open(name)
    arena.store.put("mark", np.arange(3))
    child = start(method, _outlive, arena, q)
    q.get(timeout=TIMEOUT)
    del arena
    again = ferry.Arena.open(name, create=False)
    assert again.store.get("mark").tolist() == [0, 1, 2]
    again.queue("orders").put(None)
    finish(child)


def test_a_program_that_a_member_runs_does_not_keep_the_name(name, no_gc):
    arena = ferry.Arena.open(name)
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, close_fds=False):
        del arena
        with pytest.raises(FileNotFoundError):
            ferry.Arena.open(name, create=False)


def _as_nobody(name, outcome):
    os.setuid(65534)
    for create in (True, False):
        with pytest.raises(PermissionError, match="belongs to user 0") as refusal:
            ferry.Arena.open(name, create=create)
        assert isinstance(refusal.value, ferry.Error)
    # The members check too, and hang up without a word.
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as caller:
        caller.connect(f"\0tensorferry/{name}")
        outcome.put(socket.recv_fds(caller, 64, 4)[:2])


def _open_in_a_namespace(name, user, is_mapped, outcome):
    new_user_namespace, set_dumpable, libc = 0x10000000, 4, ctypes.CDLL(None)
    os.setgid(user)
    os.setuid(user)
    libc.prctl(set_dumpable, 1)
    if libc.unshare(new_user_namespace) != 0:
        return outcome.put("no namespaces")
    if is_mapped:
        Path("/proc/self/uid_map").write_text(f"65534 {user} 1")
    try:
        arena = ferry.Arena.open(name)
    except PermissionError as refusal:
        return outcome.put(str(refusal))
    outcome.put("opened")
    ferry.Queue(arena=arena).get()


if os.geteuid() == 0:  # Only root can become somebody else.

    @pytest.mark.parametrize("name", ["name"], indirect=True)
    def test_another_user_is_refused(name, stranger, q):
        stranger()
        finish(start("fork", _as_nobody, name, q))
        assert q.get_nowait() == (b"", [])

    @pytest.mark.parametrize("name", ["name"], indirect=True)
    @pytest.mark.parametrize("is_mapped", [True, False])
    def test_two_users_who_are_each_nobody_in_their_own_namespace_are_refused(name, is_mapped, q):
        host = start("fork", _open_in_a_namespace, name, 1001, is_mapped, q)
        if (outcome := q.get(timeout=TIMEOUT)) == "no namespaces":
            pytest.skip("this system gives an ordinary user no user namespace")
        start("fork", _open_in_a_namespace, name, 1002, is_mapped, q)
        assert outcome == "opened" and "cannot be told from others" in q.get(timeout=TIMEOUT)
        assert host.is_alive()


@pytest.mark.parametrize("name", ["name"], indirect=True)
def test_another_layout_version_is_refused_by_name(name):
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as future_release:
        future_release.bind(f"\0tensorferry/{name}")
        future_release.listen()

        def answer():
            with future_release.accept()[0] as caller:
                caller.send((99).to_bytes(8, sys.byteorder) + b"whatever it may say")

        threading.Thread(target=answer).start()
        with pytest.raises(ferry.Error, match=f"{name}.* has layout version 99 .*same release"):
            ferry.Arena.open(name)


BAD_NAMES = ["", "x" * 81, "a\0b", "a\nb", "/tmp/", "x" * 10**6, "\udcff", Path("\udcff")]


@pytest.mark.parametrize("bad", BAD_NAMES, ids=range(len(BAD_NAMES)))
def test_a_bad_name_is_refused(bad):
    with pytest.raises(ValueError, match="cannot name an arena") as refusal:
        ferry.Arena.open(bad)
    assert len(str(refusal.value)) < 400


def test_a_bad_type_or_limit_is_refused_whether_or_not_the_arena_exists(name):
    with pytest.raises(TypeError):
        ferry.Arena.open(7)
    for _ in range(2):
        with pytest.raises(ValueError, match="limit"):
            ferry.Arena.open(name, limit=1)
        kept = ferry.Arena.open(name)
    assert kept.stats().members == 1


def test_a_path_never_replaces_what_is_not_a_dead_arenas_socket(tmp_path):
    (notes := tmp_path / "notes").write_text("mine")
    with socket.socket(socket.AF_UNIX) as other, pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path)
        other.bind("other")
        other.listen()
        for path in (notes, Path("other"), tmp_path):
            with pytest.raises(ValueError, match="something else is at that path"):
                ferry.Arena.open(path)
        assert ferry.Arena.open(Path("new")) == ferry.Arena.open(tmp_path / "new")
    assert notes.read_text() == "mine"
    with pytest.raises(FileNotFoundError, match="directory does not exist"):
        ferry.Arena.open(tmp_path / "missing" / "arena")


def test_a_key_names_one_queue_that_keeps_its_messages_with_no_handle(arena):
    arena.queue("a").put(np.arange(4))
    arena.queue("b").put("other")
    arena.store.put("a", "no queue")
    assert arena.stats().live_bytes == 32
    assert arena.queue("a").get_nowait().tolist() == [0, 1, 2, 3]
    assert arena.store.keys() == ["a"]


def test_a_bound_holds_whoever_comes_first(arena):
    reader = arena.queue("a")
    arena.queue("a", maxsize=1).put(1)
    assert reader.full() and arena.queue("a").full() and arena.queue("a", 1).full()
    with pytest.raises(ValueError, match="maxsize of 1, not 2"):
        arena.queue("a", maxsize=2)
    assert reader.get_nowait() == 1
