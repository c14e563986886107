"""What tensorferry relies on and NVIDIA does not promise, asked of the driver alone. One that fails
on a real driver means that the fake, the backend and docs/reference/cuda.md need correcting."""

import ctypes
import mmap
import multiprocessing
import os
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_size_t

import cuda_driver as cu
import pytest
from support import TIMEOUT, eventually, finish, kill, run_python, start

MEMORY_TYPE, IS_MANAGED, ORDINAL, IS_IPC_CAPABLE = 2, 8, 9, 10
HERE = {"PYTHONPATH": os.pathsep.join([os.path.dirname(__file__), os.getenv("PYTHONPATH", "")])}


def memfd(name):
    """conda's Pythons lack `os.memfd_create`."""
    return ctypes.CDLL(None).memfd_create(name.encode(), 0)


@pytest.fixture
def line():
    ends = socket.socketpair()
    ends[0].settimeout(TIMEOUT)
    with ends[0], ends[1]:
        yield ends


def export_and_wait(line):
    cu.start()
    descriptor = cu.create_segment(cu.granularity())
    cu.fill(0, cu.map_segment(descriptor, cu.granularity()), cu.granularity(), 7)
    cu.call("cuCtxSynchronize")
    socket.send_fds(line, [b"x"], [descriptor])
    time.sleep(TIMEOUT)


def peek_descriptor(line):
    _, [(_, _, data)], _, _ = line.recvmsg(1, socket.CMSG_LEN(4), socket.MSG_PEEK)
    return ctypes.c_int.from_buffer_copy(data).value


def test_a_parked_descriptor_is_first_imported_after_its_exporter_was_killed(line):
    exporter = start("spawn", export_and_wait, line[1])
    line[0].recv(1, socket.MSG_PEEK)
    kill(exporter)
    for _ in range(2):
        address = cu.map_segment(descriptor := peek_descriptor(line[0]), cu.granularity())
        os.close(descriptor)
        assert cu.read(address, cu.granularity()) == {7}


def test_a_mapping_outlives_its_exporter_and_every_descriptor(line):
    exporter = start("spawn", export_and_wait, line[1])
    [descriptor] = socket.recv_fds(line[0], 1, 1)[1]
    address = cu.map_segment(descriptor, cu.granularity())
    os.close(descriptor)
    kill(exporter)
    cu.fill(0, address, 100, 8)
    assert cu.read(address, cu.granularity()) == {7, 8}


def test_a_descriptor_alone_holds_the_memory_and_closing_it_frees_that(real):
    def free_bytes():
        return cu.ask("cuMemGetInfo_v2", byref(c_size_t()))

    before = free_bytes()
    descriptor = cu.create_segment(1 << 30)
    assert before - free_bytes() > 1 << 29
    os.close(descriptor)
    eventually(lambda: before - free_bytes() < 1 << 29)


def write_then_signal(line):
    cu.start()
    _, [segment, page], _, _ = socket.recv_fds(line, 1, 2)
    address, fence = cu.map_segment(segment, cu.granularity()), mmap.mmap(page, 1)
    stream = cu.new_stream()

    @ctypes.CFUNCTYPE(None, c_size_t, ctypes.c_int, c_size_t)
    def signal(_stream, _code, round):
        fence[0] = round

    while round := line.recv(1)[0]:
        cu.fill(stream, address, cu.granularity(), round)
        cu.call("cuStreamAddCallback", stream, signal, round, 0)
    cu.call("cuCtxSynchronize")


def test_another_process_sees_the_work_that_came_before_a_callback(line):
    segment, page = cu.create_segment(cu.granularity()), memfd("fence")
    os.ftruncate(page, mmap.PAGESIZE)
    address, fence = cu.map_segment(segment, cu.granularity()), mmap.mmap(page, 1)
    writer = start("spawn", write_then_signal, line[1])
    socket.send_fds(line[0], [b"x"], [segment, page])
    for round in range(1, 30):
        line[0].send(bytes([round]))
        while fence[0] != round:
            assert writer.is_alive()
        assert cu.read(address + cu.granularity() - 4096, 4096) == {round}
    line[0].send(b"\0")
    finish(writer)


def upload_from_memfd(descriptor):
    cu.start()
    pages, nbytes = mmap.mmap(descriptor, 0), 1 << 20
    target, stream = cu.allocate(nbytes, 0), cu.new_stream()
    cu.call("cuMemHostRegister_v2", cu.address_of(pages), nbytes, 1)
    with cu.held(stream):
        cu.call("cuMemcpyHtoDAsync_v2", target, cu.address_of(pages), nbytes, stream)
        pages[:nbytes] = bytes([byte := pages[0] + 1]) * nbytes
    assert cu.read(target, nbytes, stream) == {byte}
    return pages


def upload_from_sent_memfd(line):
    upload_from_memfd(socket.recv_fds(line, 1, 1)[1][0])


def test_pages_of_a_memfd_are_registered_by_each_mapping_and_uploaded_in_stream_order(line):
    os.ftruncate(descriptor := memfd("arena"), 1 << 30)
    mappings = [upload_from_memfd(descriptor) for _ in range(2)]
    socket.send_fds(line[0], [b"x"], [descriptor])
    finish(start("spawn", upload_from_sent_memfd, line[1]))
    for pages in mappings:
        cu.call("cuMemHostUnregister", cu.address_of(pages))


def test_making_and_mapping_a_segment_does_not_wait_for_the_device():
    with cu.held(cu.new_stream(), longest=5):
        cu.map_segment(cu.create_segment(cu.granularity()), cu.granularity())


def test_one_thread_waiting_for_the_device_does_not_block_another():
    def wait_for_device():
        cu.start()
        cu.call("cuCtxSynchronize")

    address, stream = cu.allocate(4096, 0), cu.new_stream()
    with cu.held(cu.new_stream(), longest=5):
        (waiter := threading.Thread(target=wait_for_device)).start()
        waiter.join(0.2)
        cu.fill(stream, address, 4096, 1)
        assert cu.read(address, 4096, stream) == {1} and waiter.is_alive()
    waiter.join()


def test_a_thread_with_no_context_can_tell_each_kind_of_pointer():
    host, pinned = bytearray(1), mmap.mmap(-1, mmap.PAGESIZE)
    cu.call("cuMemHostRegister_v2", cu.address_of(pinned), len(pinned), 1)
    plain, managed = cu.allocate(100), cu.ask("cuMemAllocManaged", 100, 1)
    virtual = cu.map_segment(cu.create_segment(cu.granularity()), cu.granularity())
    with ThreadPoolExecutor(1) as thread:

        def ask(address, *which):
            return thread.submit(cu.pointer_attributes, address, *which).result()

        assert ask(plain + 99, MEMORY_TYPE, IS_MANAGED, ORDINAL, IS_IPC_CAPABLE) == [2, 0, 0, 1]
        assert ask(virtual + 99, MEMORY_TYPE, IS_MANAGED, ORDINAL, IS_IPC_CAPABLE) == [2, 0, 0, 0]
        assert ask(managed + 99, IS_MANAGED, ORDINAL) == [1, 0]
        assert ask(cu.address_of(pinned), MEMORY_TYPE, IS_MANAGED) == [1, 0]
        assert ask(cu.address_of(host), MEMORY_TYPE, IS_MANAGED) in ([0, 0], [1, 0])
    cu.call("cuMemHostUnregister", cu.address_of(pinned))


def export(address):
    cu.call("cuIpcGetMemHandle", byref(handle := cu.IpcHandle()), address)
    return bytes(handle)


def open_each_twice(handles):
    cu.start()
    handles = [cu.IpcHandle.from_buffer_copy(it) for it in handles]
    first, second = ([cu.ask("cuIpcOpenMemHandle_v2", it, 1) for it in handles] for _ in "12")
    assert first == second
    for byte, address in enumerate(first):
        cu.call("cuIpcCloseMemHandle", address)
        assert cu.read(address, 1000) == {byte}
        cu.call("cuIpcCloseMemHandle", address)


def test_small_neighbours_have_steady_handles_that_open_and_close_apart():
    addresses = [cu.allocate(1000, byte) for byte in range(3)]
    handles = list(map(export, addresses))
    assert handles == list(map(export, addresses)) and len(set(handles)) == 3
    finish(start("spawn", open_each_twice, handles))


def test_asking_before_cuinit_starts_nothing():
    program = """
        import ctypes, os, cuda_driver as cu
        word = ctypes.c_size_t()
        place, which = ctypes.c_size_t(ctypes.addressof(word)), ctypes.c_int(2)
        print(cu.attempt("cuDeviceGetCount", ctypes.byref(word)),
              cu.attempt("cuCtxGetDevice", ctypes.byref(word)),
              cu.attempt("cuPointerGetAttributes", 1, ctypes.byref(which), ctypes.byref(place), 8))
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
        assert nvml.nvmlInit_v2() == nvml.nvmlShutdown() == 0
        if os.fork() == 0:
            cu.start()
            os._exit(cu.read(cu.allocate(1, 9), 1).pop())
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert run_python(program, env=HERE).split() == [str(cu.NOT_INITIALIZED)] * 3 + ["9"]


def test_a_child_forked_after_cuinit_is_refused_at_once():
    def child():
        os._exit(cu.attempt("cuInit", 0))

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join(TIMEOUT)
    assert process.exitcode == cu.NOT_INITIALIZED
