"""A named arena that outlives its members."""

import time
import uuid

import pytest
from support import TIMEOUT, eventually, keepers, run_python

import tensorferry as ferry


@pytest.fixture(params=["name", "path"])
def name(request, tmp_path):
    return uuid.uuid4().hex if request.param == "name" else str(tmp_path / "arena")


def run(name, program, options=""):
    opening = f"import os, tensorferry as ferry; arena = ferry.Arena.open({name!r}, {options})"
    return run_python(f"{opening}\n{program}", env={"MARK": name})


def is_free(name):
    try:
        ferry.Arena.open(name, create=False)
    except FileNotFoundError:
        return True
    return False


def test_messages_wait_for_a_reader_that_starts_after_their_senders_have_gone(name):
    run(name, "arena.queue('q').put(1); os._exit(0)")
    run(name, "arena.queue('q').put(2)")
    assert len(keepers(name)) == 1
    assert run(name, "print([arena.queue('q').get(timeout=60) for _ in 'ab'])") == "[1, 2]\n"
    assert is_free(name)
    eventually(lambda: not keepers(name))


def test_a_version_waits_for_its_first_reader_only(name):
    run(name, "arena.store.put('w', 7)")
    assert run(name, "print(arena.store.get('w'))") == "7\n"
    assert is_free(name)


@pytest.mark.parametrize(
    ("program", "options"),
    [
        ("", ""),
        ("q = arena.queue('q'); q.put(1); q.get()", ""),
        ("arena.store.put('w', 7)", "linger=0"),
    ],
)
def test_with_nothing_to_keep_the_name_is_free_at_once(name, program, options):
    run(name, program, options)
    assert is_free(name)
    eventually(lambda: not keepers(name))


def test_weights_outlive_all_who_use_them_for_the_given_time(name):
    run(name, "arena.store.put('w', 7); os._exit(0)", f"linger={TIMEOUT}")
    for _ in range(2):
        assert run(name, "print(arena.store.get('w'), arena.stats().members)") == "7 1\n"
    run(name, "", "linger=0.5")
    started = time.monotonic()
    eventually(lambda: not keepers(name))
    assert time.monotonic() - started < TIMEOUT / 2 and is_free(name)


def test_a_keeper_is_nobodys_child_and_holds_no_descriptor_of_the_programs(name):
    program = """if True:
        reader, writer = os.pipe()
        os.set_inheritable(writer, True)
        arena.store.put("w", 7)
        os.close(writer)
        try:
            os.wait()
        except ChildProcessError:
            print(os.read(reader, 1))
    """
    assert run(name, program) == "b''\n"


@pytest.mark.parametrize("linger", [-1, float("nan")])
def test_a_senseless_time_is_refused(name, linger):
    with pytest.raises(ValueError, match="linger"):
        ferry.Arena.open(name, linger=linger)
    assert is_free(name)


def test_the_creators_own_read_does_not_end_the_wait(name):
    visit = f"import tensorferry; tensorferry.Arena.open({name!r})"
    program = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {visit!r}])"
    run(name, f"{program}; arena.store.put('w', 7); arena.store.get('w')")
    assert run(name, "print(arena.store.get('w'))") == "7\n"
