"""The registry, the Worker view and foreign memory. `portable/` has what holds on any backend."""

import ctypes
import multiprocessing
import pickle
import signal
import subprocess
import sys
import weakref

import numpy as np
import pytest
from simulated import sim
from support import ROOT, TIMEOUT, WITH_PLUGINS, finish, run_python, start
from support.orderings import NEW, bytes_in, filled

import tensorferry as ferry


def test_installed_plugins_are_listed_after_the_host():
    names = ferry.backends()
    assert names[0] == "cpu" and {"sim", "unshared"} <= set(names)
    assert ferry.backend("sim:1") is ferry.backend("sim")
    assert ferry.backend("sim").abilities - ferry.backend("unshared").abilities == {
        "sharing",
        "lending",
    }


def test_an_unknown_name_lists_the_known_ones():
    for look_up in (ferry.backend, ferry.Device, ferry.Stream, ferry.Event):
        with pytest.raises(ferry.DeviceError, match=r'"tpu".*cpu.*sim'):
            look_up("tpu:0")


@pytest.mark.parametrize("device", [2, -1, 10**30, "cpu", "unshared:0", "sim:x", "sim:", 1.5])
def test_a_backend_refuses_what_is_not_one_of_its_devices(device):
    with pytest.raises(ferry.DeviceError):
        ferry.backend("sim").set_device(device)
    assert ferry.backend("sim").current_device() == 0


def test_a_backend_refuses_anothers_stream():
    with pytest.raises(ferry.DeviceError, match="not a device of sim"):
        ferry.backend("sim").set_stream(ferry.Stream("unshared:0"))
    with pytest.raises(TypeError, match="not a stream"):
        ferry.backend("sim").set_stream("fast")


def test_a_device_equals_its_name_and_with_no_number_is_the_current_one():
    assert {ferry.Device("sim:1"): 1}["sim:1"] == 1
    with ferry.backend("sim").device(1):
        assert ferry.Device("sim") == "sim:1" != ferry.Device("sim:0")


def test_an_unavailable_backend_says_why():
    program = """
        import tensorferry as ferry
        sim = ferry.backend("sim")
        print(sim.is_available(), sim.device_count(), sim.unavailable_reason())
    """
    said = run_python(program, env={**WITH_PLUGINS, "TENSORFERRY_SIM": "visible="})
    assert said == "False 0 sim is not available: every device is hidden\n"


def test_asking_what_there_is_leaves_the_devices_usable_in_a_forked_child():
    program = """
        import os, tensorferry as ferry
        sim = ferry.backend("sim")
        assert sim.is_available() and (sim.device_count(), sim.current_device()) == (2, 0)
        ferry.device_of(64)
        if os.fork() == 0:
            print(sim.empty(4).to("cpu").shape, flush=True)
            os._exit(0)
        os.wait()
    """
    assert run_python(program, env=WITH_PLUGINS) == "(4,)\n"


def test_the_host_faults_on_the_simulated_devices_memory():
    tensor = filled("sim:0", NEW)
    for read in (tensor.numpy, lambda: np.asarray(tensor)):
        with pytest.raises(ferry.DeviceError, match="not in host memory"):
            read()
    with pytest.raises(BufferError, match="not in host memory"):
        memoryview(tensor)
    program = (
        "import ctypes, resource, tensorferry as ferry;"
        "resource.setrlimit(resource.RLIMIT_CORE, (0, 0));"
        "tensor = ferry.backend('sim').empty(1); ctypes.string_at(tensor.data_ptr, 1)"
    )
    done = subprocess.run([sys.executable, "-c", program], env=WITH_PLUGINS, timeout=TIMEOUT)
    assert done.returncode == -signal.SIGSEGV


def test_a_tensor_crosses_between_backends():
    assert bytes_in(filled("sim:1", NEW).to("unshared:0").to("sim:0").to("unshared:1")) == {NEW}


def driver_calls():
    return sim.calls("properties") + sim.calls("set_device")


def ask_worker(generations, method):
    before, worker = driver_calls(), ferry.backend("sim").Worker
    assert worker.current_device() == 1
    assert worker.get_device_properties().name == "Simulated device 1"
    if generations:
        finish(start(method, ask_worker, generations - 1, method))
    worker.set_device("sim:0")
    assert worker.get_device_properties().name == "Simulated device 0"
    with pytest.raises(ferry.DeviceError, match="no sim:2"):
        worker.set_device(2)
    assert driver_calls() == before


def test_children_and_grandchildren_answer_without_the_driver(method):
    with ferry.backend("sim").device(1):
        finish(start(method, ask_worker, 1, method))


def use_a_stream_then_spawn():
    with ferry.Stream("sim:1"):
        finish(start("spawn", ask_worker, 0, "spawn"))


def test_the_snapshot_is_passed_on_by_a_parent_that_never_asked_for_the_backend():
    program = "import test_devices; test_devices.use_a_stream_then_spawn()"
    run_python(program, env={"PYTHONPATH": f"{ROOT}/tests:{ROOT}/tests/devices:{ROOT}/tests/site"})


def test_a_pickled_worker_serves_any_other_program():
    program = f"""
        import pickle, simulated
        worker = pickle.loads({pickle.dumps(ferry.backend("sim").Worker)!r})
        print(worker.get_device_properties(1).name, simulated.sim.calls("properties"))
    """
    assert run_python(program, env=WITH_PLUGINS) == "Simulated device 1 0\n"


def test_a_pool_that_pickles_on_its_own_thread_passes_the_current_device_on():
    backend = ferry.backend("sim")
    with backend.device(1), multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply(backend.Worker.current_device) == 1


def test_really_setting_the_device_leaves_the_worker_no_stale_answer():
    backend = ferry.backend("sim")
    backend.Worker.set_device(1)
    assert (backend.Worker.current_device(), backend.current_device()) == (1, 0)
    backend.set_device(0)
    assert backend.Worker.current_device() == 0


def wrap_after_fork(address):
    host = np.ones(4, "u1")
    assert ferry.from_blob(host.ctypes.data, 4, "uint8").device == "cpu"
    with pytest.raises(ferry.DeviceError, match="forked"):
        ferry.from_blob(address, 4, "uint8")


def test_after_a_fork_a_devices_pointer_is_never_taken_for_the_hosts():
    tensor = filled("sim:0", NEW)
    finish(start("fork", wrap_after_fork, tensor.data_ptr))


def test_from_blob_shares_the_memory_and_keeps_its_owner_for_every_view(no_gc):
    owner, log = (ctypes.c_int16 * 6)(*range(6)), []
    address, alive = ctypes.addressof(owner), weakref.ref(owner)

    def delete(pointer):
        log.append((pointer, alive() is not None))

    tensor = ferry.from_blob(address + 10, (2, 3), "int16", (-1, -2), deleter=delete, owner=owner)
    array, buffer = np.from_dlpack(tensor), memoryview(tensor)
    owner[0] = 9
    del owner, tensor
    assert array.tolist() == buffer.tolist() == [[5, 3, 1], [4, 2, 9]]
    del array
    assert log == []
    del buffer
    assert (log, alive()) == ([(address + 10, True)], None)


@pytest.mark.parametrize(
    ("change", "error"),
    [
        ({"ptr": 0}, ValueError),
        ({"ptr": -8}, ValueError),
        ({"ptr": 2**64 - 2}, ValueError),
        ({"ptr": "0x10"}, TypeError),
        ({"shape": -1}, ValueError),
        ({"shape": (2**40, 2**40)}, ValueError),
        ({"strides": (1, 1)}, ValueError),
        ({"strides": (2**62,)}, ValueError),
        ({"dtype": "float7"}, ValueError),
        ({"device": "sim:0"}, ferry.DeviceError),
        ({"deleter": 5}, TypeError),
    ],
)
def test_from_blob_refuses_nonsense_and_leaves_the_memory_the_callers(change, error):
    array, deleted = np.zeros(4, "float32"), []
    good = {"ptr": array.ctypes.data, "shape": 4, "dtype": "float32", "deleter": deleted.append}
    with pytest.raises(error):
        ferry.from_blob(**good | change)
    assert deleted == []


def test_a_deleter_that_raises_is_logged_and_hides_no_other_exception(caplog):
    array = np.zeros(1)
    with pytest.raises(KeyError):
        [ferry.from_blob(array.ctypes.data, 1, "float64", deleter=lambda _: 1 / 0), {}["missing"]]
    assert "a deleter raised" in caplog.text and "ZeroDivisionError" in caplog.text


def test_the_read_only_flag_crosses_dlpack_both_ways():
    array = np.zeros(3)
    array.flags.writeable = False
    tensor = ferry.from_dlpack(array)
    assert not np.from_dlpack(tensor).flags.writeable
    with pytest.raises(ValueError, match="read-only"):
        tensor.copy_(np.ones(3))
    with pytest.raises(BufferError, match="read-only"):
        tensor.__dlpack__()


def test_exiting_with_work_and_deleters_pending_is_quiet():
    program = """
        import tensorferry as ferry
        memory, stream = ferry.backend("sim").empty(4), ferry.Stream("sim:0")
        for seconds in (0.001, 0.01, 600):
            stream._sleep(seconds)
            ferry.from_blob(memory.data_ptr, 4, "float32", deleter=id).record_stream(stream)
    """
    run_python(program, env=WITH_PLUGINS)


def test_exiting_lets_a_running_deleter_finish():
    program = """
        import threading, time, tensorferry as ferry
        memory, has_begun = ferry.backend("sim").empty(4), threading.Event()
        def delete(pointer):
            has_begun.set()
            for _ in range(100):
                time.sleep(0.001)
            print("deleted")
        ferry.from_blob(memory.data_ptr, 4, "float32", deleter=delete).__dlpack__(stream=-1)
        has_begun.wait()
    """
    assert run_python(program, env=WITH_PLUGINS) == "deleted\n"
