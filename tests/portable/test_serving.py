"""Device tensors in and out of served models."""

import os
import signal
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import WITH_PLUGINS, eventually
from support.serving import (
    DECOUPLED,
    SCRIPTED_CONFIG,
    add_model,
    events,
    parameter,
    script,
    serving,
    tensor,
)

# `late(byte)` gives a tensor that a side stream will have filled only after a pause.
SETUP = """
import tensorferry as ferry
device = ferry.Device(f"{os.environ['BACKEND']}:{self.args['model_instance_device_id']}")
backend, side = ferry.backend(device), ferry.Stream(device)
def filled(byte, empty=backend.empty):
    return empty(8, "uint8", device).copy_(np.full(8, byte, "u1"))
def late(byte, empty=backend.empty):
    source, target = filled(byte), filled(0, empty)
    with side:
        side._sleep(0.02)
        return target.copy_(source)
def out(tensor):
    return pb.InferenceResponse([pb.Tensor.from_dlpack("blob", tensor)])
"""


ON_DEVICE = SCRIPTED_CONFIG + "instance_group { kind: KIND_GPU gpus: 0 }\n"
UPLOADED = parameter("FORCE_CPU_ONLY_INPUT_TENSORS", "no")


def environment(name):
    return {"BACKEND": name, **WITH_PLUGINS}


@pytest.fixture(scope="module")
def server(request, tmp_path_factory):
    name, folder = request.config.getoption("device"), tmp_path_factory.mktemp("devices")
    add_model(folder / "models", "script", ON_DEVICE)
    add_model(folder / "models", "stream", ON_DEVICE + DECOUPLED + UPLOADED)
    add_model(folder / "models", "uploaded", ON_DEVICE + UPLOADED)
    add_model(folder / "models", "on_host", SCRIPTED_CONFIG + "instance_group { kind: KIND_CPU }")
    with serving(folder / "models", f"--device-type={name}", env=environment(name)) as server:
        yield server


def code(text):
    return SETUP + textwrap.dedent(text)


def blob(server, text, *arguments):
    return server.output(code(text), *arguments)


def test_a_group_has_an_instance_on_each_device_of_its_backend(backend, repository, serve):
    named = SCRIPTED_CONFIG + parameter("DEVICE_TYPE", backend.name)
    count = backend.device_count()
    add_model(repository, "script", named)
    add_model(repository, "absent", named + f"instance_group {{ kind: KIND_GPU gpus: {count} }}")
    server = serve("--exit-on-error=false", env=environment(backend.name))
    assert f"invalid or unsupported gpu id {count}" in server.states()["absent"]
    (group,) = server.ask("script/config")[1]["instance_group"]
    assert (group["kind"], group["gpus"]) == ("KIND_GPU", list(range(count)))
    where = "self.args['model_instance_kind'], device.index"
    seen = {server.run(code(f"return [text(({where}))]")) for _ in range(count)}
    assert seen == {str(("GPU", index)) for index in range(count)}


@pytest.mark.parametrize("empty", ["backend.empty", "ferry.empty"])
@pytest.mark.parametrize("model", ["script", "on_host"])
def test_each_client_gets_its_own_finished_output_from_a_side_stream(server, model, empty):
    def ask(byte):
        return blob(server, f"with side: return [out(late({byte}, {empty}))]", model)

    with ThreadPoolExecutor(32) as pool:
        assert list(pool.map(ask, range(1, 33))) == [[byte] * 8 for byte in range(1, 33)]


def test_a_bare_capsule_is_finished_whichever_stream_writes_it(server):
    assert blob(server, "return [out(late(7).__dlpack__(stream=-1))]") == [7] * 8


def test_an_output_born_in_the_arena_is_not_copied_and_any_other_once(server):
    def copied():
        """On the device. The download for the client counts as the host's."""
        count = "ferry.default_arena().stats(device).copied_bytes"
        return int(server.run(code(f"return [text({count})]")))

    before = copied()
    assert blob(server, "return [out(filled(7, ferry.empty))]") == [7] * 8
    assert copied() == before
    assert blob(server, "return [out(filled(7))]") == [7] * 8
    assert copied() == before + 8
    live = code("return [text(ferry.default_arena().stats(device).live_bytes)]")
    eventually(lambda: server.run(live) == "0")


def test_a_stream_may_send_from_another_thread_and_reuse_its_buffer(server):
    frames = """
        sender, buffer, other = request.get_response_sender(), filled(0), ferry.Stream(device)
        def send():
            for byte in range(1, 6):
                source, spoiled = filled(byte), filled(99)
                other.synchronize()
                with side:
                    side._sleep(0.02)
                    response = out(buffer.copy_(source))
                sender.send(response)
                with other:
                    buffer.copy_(spoiled)
            sender.send(flags=FINAL)
        threading.Thread(target=send).start()
    """
    assert [it["blob"] for it in server.stream(code(frames))] == [[it] * 8 for it in range(1, 6)]


@pytest.mark.parametrize("size", [3, 100_000])
@pytest.mark.parametrize(("model", "on_host"), [("script", True), ("uploaded", False)])
def test_inputs_are_on_the_device_only_if_the_config_allows_it(server, model, on_host, size):
    values = [it % 251 for it in range(size)]
    echo = f"""
        data = pb.get_input_tensor_by_name(request, "data")
        assert data.is_cpu() == {on_host} and data.as_numpy()[2] == 2
        tensor = ferry.from_dlpack(data)
        assert tensor.device == (ferry.Device("cpu") if {on_host} else device)
        return [out(tensor)]
    """
    assert blob(server, echo, model, tensor("data", "UINT8", [size], values)) == values


def test_a_decoupled_model_gets_device_inputs_too(server):
    echo = code("""
        data = pb.get_input_tensor_by_name(request, "data")
        assert not data.is_cpu()
        request.get_response_sender().send(out(data.to_dlpack()), FINAL)
    """)
    assert server.ask("stream/generate", {"code": echo, "data": [1, 2]})[1]["blob"] == [1, 2]


def test_a_device_tensor_has_no_numpy_view_and_any_layout_is_sent(server):
    status, answer = server.ask(
        "script/infer", script(code("out(filled(1)).output_tensors()[0].as_numpy()"))
    )
    assert status == 500 and "stored in GPU" in answer["error"]
    transposed = (
        "return [out(ferry.from_dlpack(np.arange(6, dtype='u1').reshape(2, 3).T).to(device))]"
    )
    assert blob(server, transposed) == [0, 3, 1, 4, 2, 5]


def test_a_worker_killed_before_its_device_has_written_sends_an_error_not_the_bytes(
    server, tmp_path
):
    unfinished = f"""
        self.sender, target = request.get_response_sender(), filled(0, ferry.empty)
        self.sender.send(text(os.getpid()))
        with side:
            side._sleep(30)
            self.sender.send(out(target))
        open("{tmp_path}/sent", "w").close()
    """
    stream = events(server.open_stream(code(unfinished)).getresponse())
    pid = int(next(stream))
    eventually((tmp_path / "sent").exists)
    os.kill(pid, signal.SIGKILL)
    (error,) = stream
    assert "SIGKILL" in str(error)
    eventually(server.is_ready)
