"""torch's tensors, streams and kernels. They need a real driver."""

import threading
import time

import pytest
import torch
from support import TIMEOUT, eventually, finish, kill, run_python, start

import tensorferry as ferry
from tensorferry.torch import DataLoader

N = 1 << 20
DEVICE = "cuda:0"


def stall():
    """Keeps the current stream busy for about half a second."""
    torch.cuda._sleep(1_000_000_000)


@pytest.fixture(autouse=True)
def kernels_are_loaded():
    """Loading one at its first launch would wait for the device, and hide a fault of order."""
    tensor = torch.zeros(N, device=DEVICE)
    tensor.fill_(1).clone().add_(1)
    torch.cuda._sleep(1)
    torch.cuda.synchronize()


def values(tensor):
    return set(tensor.cpu().unique().tolist())


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int64", "bool", "complex64"])
def test_every_view_arrives_as_it_was(q, dtype):
    whole = (torch.arange(24000, device=DEVICE) % 7).to(getattr(torch, dtype)).reshape(20, 30, 40)
    views = [whole, whole.permute(2, 0, 1), whole[3:, 5, 1:], whole[:, ::7, ::3], whole[1, 2, 3]]
    for view in [*views, whole[:0], whole[0, 0].expand(5, 40), whole.conj()]:
        q.put(view)
        received = q.get(timeout=TIMEOUT)
        assert (type(received), received.device) == (torch.Tensor, view.device)
        assert received.dtype == view.dtype and torch.equal(received, view)


def answer_with_values(q, back):
    """Its first use of CUDA is a tensor that arrives."""
    while (tensor := q.get(timeout=TIMEOUT)) is not None:
        assert torch.cuda.is_initialized()
        with torch.cuda.stream(torch.cuda.Stream()):
            back.put(values(tensor + 0))
        del tensor


def test_each_route_is_ordered_after_torchs_stream_and_does_not_wait_for_it(arena, q, back):
    receiver = start("spawn", answer_with_values, q, back)
    plain, stream = torch.zeros(2 * N, device=DEVICE)[N:], torch.cuda.Stream()
    shared = ferry.share(plain, arena)
    for number in range(1, 3):
        for tensor, wrap in [(plain, None), (shared, None), (plain, ferry.lend)]:
            tensor.zero_()
            torch.cuda.synchronize()
            with torch.cuda.stream(stream):
                stall()
                tensor.fill_(number)
                q.put(wrap(tensor) if wrap else tensor)
                assert not stream.query()
            assert back.get(timeout=TIMEOUT) == {number}
    q.put(None)
    finish(receiver)
    assert arena.stats().copied_bytes == 3 * plain.nbytes


def check_each_generation(q, back):
    wrong = torch.zeros((), dtype=torch.int64, device=DEVICE)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for generation in range(1000):
            tensor = q.get(timeout=TIMEOUT)
            torch.cuda._sleep(500_000)
            wrong += (tensor != generation).sum()
            del tensor
        back.put(wrong.item())


def test_one_buffer_refilled_behind_slow_kernels_at_both_ends_loses_no_generation(arena, back):
    q = ferry.Queue(4, arena)
    receiver = start("spawn", check_each_generation, q, back)
    with torch.cuda.stream(torch.cuda.Stream()):
        buffer = torch.empty(N // 16, device=DEVICE)
        for generation in range(1000):
            torch.cuda._sleep(200_000)
            q.put(buffer.fill_(generation), timeout=TIMEOUT)
    assert back.get(timeout=TIMEOUT) == 0
    finish(receiver)
    eventually(lambda: arena.stats().live_bytes == 0)


def test_a_block_is_not_reused_while_torchs_kernel_still_reads_it(arena, q):
    q.put(torch.ones(N, device=DEVICE))
    tensor, seen = q.get(timeout=TIMEOUT), torch.zeros(N, device=DEVICE)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        stall()
        seen.copy_(tensor)
    del tensor
    for _ in range(3):
        q.put(torch.zeros(N, device=DEVICE))
    assert not stream.query()
    stream.synchronize()
    assert values(seen) == {1}


def send_a_model_and_wait(q, back):
    torch.manual_seed(0)
    model, batch = torch.nn.Linear(64, 8, device=DEVICE), torch.randn(4, 64, device=DEVICE)
    q.put((model, batch, model(batch).detach()))
    torch.cuda.synchronize()
    back.put("finished")
    ferry.Queue().get()


def test_a_model_runs_and_trains_after_its_sender_was_killed(q, back):
    sender = start("spawn", send_a_model_and_wait, q, back)
    assert back.get(timeout=TIMEOUT) == "finished"
    kill(sender)
    model, batch, expected = q.get(timeout=TIMEOUT)
    torch.testing.assert_close(output := model(batch), expected)
    output.sum().backward()
    assert values(model.bias.grad) == {4}


def test_a_future_orders_torchs_streams():
    tensor, future = torch.zeros(N, device=DEVICE), ferry.Future()
    torch.cuda.synchronize()
    with torch.cuda.stream(writing := torch.cuda.Stream()):
        stall()
        future.set_result({"tensor": tensor.fill_(3)})
    with torch.cuda.stream(torch.cuda.Stream()):
        seen = future.wait()["tensor"].clone()
        assert not writing.query()
        assert values(seen) == {3}


def test_a_callback_runs_on_a_fresh_stream_for_torch_too(cuda):
    def add_one(done):
        handles.extend([torch.cuda.current_stream().cuda_stream, cuda.current_stream().handle])
        return done.value().clone().add_(1)

    tensor, future, handles = torch.zeros(N, device=DEVICE), ferry.Future(), []
    later = future.then(add_one)
    with torch.cuda.stream(writing := torch.cuda.Stream()):
        stall()
        future.set_result(tensor.fill_(3))
        assert torch.cuda.current_stream() == writing
    assert handles[0] == handles[1] not in (0, writing.cuda_stream)
    assert values(later.wait()) == {4}


def test_both_libraries_agree_on_devices_streams_and_pointers(cuda):
    ours, theirs = cuda.get_device_properties(0), torch.cuda.get_device_properties(0)
    assert cuda.device_count() == torch.cuda.device_count()
    assert (ours.name, ours.uuid.hex()) == (theirs.name, str(theirs.uuid).replace("-", ""))
    assert (ours.major, ours.minor) == (theirs.major, theirs.minor)
    assert ferry.Stream.wrap(stream := torch.cuda.Stream()).handle == stream.cuda_stream
    tensor, pinned = torch.ones(5, device=DEVICE), torch.ones(5).pin_memory()
    assert str(ferry.device_of(tensor.data_ptr())) == DEVICE
    assert str(ferry.device_of(pinned.data_ptr())) == str(ferry.from_dlpack(pinned).device) == "cpu"
    for view in (torch.from_dlpack, torch.as_tensor):
        assert values(view(ferry.from_dlpack(tensor))) == {1}


def test_torch_sees_a_pinned_arena_block_as_pinned(arena):
    block = ferry.empty(N, arena=arena).pin_memory(DEVICE)
    assert (tensor := torch.from_dlpack(block).fill_(2)).is_pinned()
    assert values(tensor.to(DEVICE, non_blocking=True)) == {2}


def test_a_loaders_pinned_batches_reach_the_gpu_intact():
    samples = torch.arange(64.0).unsqueeze(1).expand(64, N // 16)
    batches = iter(DataLoader(samples, batch_size=4, num_workers=2, pin_memory=True))
    stall()
    copies = [(it.is_pinned(), it.to(DEVICE, non_blocking=True)) for it in batches]
    assert all(is_pinned for is_pinned, _ in copies)
    assert torch.equal(torch.cat([copy for _, copy in copies]).cpu(), samples)


def test_a_graph_that_reads_an_arena_tensor_sees_its_later_contents(arena):
    tensor, graph = ferry.share(torch.zeros(N, device=DEVICE), arena), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = tensor + 1
    tensor.fill_(4)
    graph.replay()
    assert values(result) == {5}


def test_a_tensor_may_be_dropped_during_a_capture(arena):
    kept, dropped = (ferry.share(torch.ones(N, device=DEVICE), arena) for _ in range(2))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        del dropped
        time.sleep(0.1)
        result = kept + 1
    graph.replay()
    assert values(result) == {2}
    eventually(lambda: arena.stats().live_bytes == kept.nbytes)


def send_ones(q):
    while True:
        q.put(torch.ones(1024, device=DEVICE))


@pytest.fixture
def traffic(arena):
    """A thread that takes and drops tensors all the while. Gives a list that counts them."""
    q, taken, is_over = ferry.Queue(4, arena), [], threading.Event()

    def take():
        while not is_over.is_set():
            taken.append(q.get(timeout=TIMEOUT).numel())

    sender = start("spawn", send_ones, q)
    (thread := threading.Thread(target=take)).start()
    eventually(lambda: len(taken) > 100)
    yield taken
    is_over.set()
    thread.join()
    kill(sender)


def test_graphs_are_captured_beside_a_queue(traffic):
    tensor, before = torch.zeros(N, device=DEVICE), len(traffic)
    for number in range(200):
        with torch.cuda.stream(torch.cuda.Stream()):
            (graph := torch.cuda.CUDAGraph()).capture_begin()
            result = tensor + number
            time.sleep(0.002)
            graph.capture_end()
        graph.replay()
        assert values(result) == {number}
    assert len(traffic) > before + 200


def test_a_compiled_function_captures_its_graphs_beside_a_queue(traffic, arena):
    compiled = torch.compile(lambda x: (x * 2).relu() + 1, mode="reduce-overhead", dynamic=False)
    for number in range(12):
        batch = torch.from_dlpack(ferry.empty(64 + number // 4, device=DEVICE, arena=arena))
        assert values(compiled(batch.fill_(number))) == {2 * number + 1}
    assert torch._inductor.cudagraph_trees.get_manager(0, create_if_none_exists=False).roots


def test_an_arena_tensor_stays_shared_through_torchs_own_pipe(arena):
    tensor = ferry.share(torch.zeros(N, device=DEVICE), arena)
    ours, theirs = torch.multiprocessing.Pipe()
    ours.send(tensor[5:])
    theirs.recv().fill_(3)
    assert values(tensor[5:]) == {3}


def test_torch_gets_its_memory_back_with_no_further_call(q):
    before, tensor = torch.cuda.memory_allocated(), torch.ones(N, device=DEVICE)
    stall()
    q.put(tensor)
    del tensor
    eventually(lambda: torch.cuda.memory_allocated() <= before)


@pytest.mark.parametrize("setting", ["expandable_segments:True", "backend:cudaMallocAsync"])
def test_torchs_other_allocators_are_copied_from_but_cannot_lend(setting):
    program = """
        import torch, tensorferry as ferry
        q, tensor = ferry.Queue(), torch.arange(1 << 24, device="cuda")
        q.put(tensor)
        assert torch.equal(q.get_async().result(60), tensor)
        try:
            q.put(ferry.lend(tensor))
        except ferry.DeviceError as error:
            print(error)
    """
    assert "expandable_segments" in run_python(program, env={"PYTORCH_ALLOC_CONF": setting})


def test_a_child_forked_after_torch_started_cuda_is_told_to_spawn():
    program = """
        import os, torch, tensorferry as ferry
        torch.ones(1, device="cuda")
        if os.fork() == 0:
            try:
                ferry.empty(1, device="cuda:0")
            except ferry.DeviceError as error:
                print(error, flush=True)
            os._exit(0)
        os.wait()
    """
    assert "spawn" in run_python(program, env={"PYTHONWARNINGS": "ignore"})


def test_cuda_means_torchs_gpu_after_it_has_only_worked_on_another(two_gpus):
    program = """
        import torch, tensorferry as ferry
        torch.ones(1, device="cuda:1")
        print(ferry.Device("cuda"))
        with ferry.backend("cuda").device(1):
            print(torch.empty(1, device="cuda").device)
        print(torch.cuda.current_device())
    """
    assert run_python(program).split() == ["cuda:0", "cuda:1", "0"]


def test_an_arena_tensor_moves_to_another_gpu(two_gpus):
    """torch's own move is known to work only between peers. A failure may last, so it is last."""
    program = """
        import torch, tensorferry as ferry
        tensor = ferry.share(torch.arange(1000, device="cuda:0"))
        moves = {
            "ours": lambda: torch.from_dlpack(ferry.from_dlpack(tensor).to("cuda:1")),
            "clone": lambda: tensor.clone().to("cuda:1"),
            "plain": lambda: tensor.to("cuda:1"),
        }
        for name, move in moves.items():
            try:
                print(name if move().tolist() == list(range(1000)) else "wrong")
            except RuntimeError:
                print("refused")
    """
    *safe, plain = run_python(program).split()
    assert safe == ["ours", "clone"] and plain != "wrong"
    if plain == "refused":
        assert not torch.cuda.can_device_access_peer(1, 0)
        pytest.xfail("torch cannot move virtual memory between these GPUs")
