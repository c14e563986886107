import contextlib
import os
import signal
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import tritonclient.http as triton
from ray import serve as ray_serve
from support import eventually, is_alive
from support.serving import (
    DECOUPLED,
    ECHO,
    SCRIPTED,
    SCRIPTED_CONFIG,
    Endpoint,
    add_model,
    echoed,
    events,
    script,
)
from tritonclient.utils import InferenceServerException

import tensorferry as ferry
from tensorferry.ray import Parcel, deployment

COUNT_TO_THREE = """
    sender = request.get_response_sender()
    for number in range(3):
        sender.send(text(number))
    sender.send(flags=FINAL)
"""


class Mounted(Endpoint):
    """An application's routes, under its prefix."""

    def __init__(self, ingress, prefix):
        super().__init__(ingress, None, None)
        self.prefix = prefix

    def send(self, path, *request, **options):
        return super().send(self.prefix + path, *request, **options)


@contextlib.contextmanager
def running(ingress, name, repository, **options):
    options = {"graceful_shutdown_wait_loop_s": 0.1, **options}
    endpoint = Mounted(ingress, f"/{name}")
    try:
        application = deployment(repository, **options)
        endpoint.handle = ray_serve.run(application, name=name, route_prefix=endpoint.prefix)
        yield endpoint
    finally:
        ray_serve.delete(name)


@pytest.fixture(scope="module")
def app(nodes, ingress, tmp_path_factory):
    repository = tmp_path_factory.mktemp("models")
    add_model(repository, "script")
    add_model(repository, "stream", SCRIPTED_CONFIG + DECOUPLED)
    add_model(repository, "echo", 'backend: "python"\n' + echoed("x", "FP32", [-1]), ECHO)
    with running(ingress, "app", repository, ray_actor_options=nodes.near) as endpoint:
        yield endpoint


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_tritonclient_works_through_the_ingress(app, compression):
    array = np.random.default_rng(0).random(1 << 20, np.float32)
    given = [triton.InferInput("x", array.shape, "FP32").set_data_from_numpy(array)]
    with triton.InferenceServerClient(app.http + app.prefix) as client:
        assert client.is_server_ready() and client.is_model_ready("echo")
        assert client.get_model_metadata("echo")["inputs"][0]["name"] == "x"
        both = {f"{it}_compression_algorithm": compression for it in ("request", "response")}
        assert np.array_equal(client.infer("echo", given, **both).as_numpy("out_x"), array)
        with pytest.raises(InferenceServerException, match="nö such"):
            client.infer("nö such", given)


def test_a_stream_arrives_as_it_is_made_and_a_client_that_leaves_cancels_it(app, tmp_path):
    code = f"""
        sender = request.get_response_sender()
        sender.send(text("first"))
        while not sender.is_cancelled():
            time.sleep(0.01)
        pathlib.Path("{tmp_path}/cancelled").touch()
        sender.send(flags=FINAL)
    """
    with contextlib.closing(app.open_stream(code)) as link, link.getresponse() as response:
        assert next(events(response)) == "first"
    eventually((tmp_path / "cancelled").exists)
    assert app.stream(COUNT_TO_THREE) == ["0", "1", "2"]


def test_a_handle_takes_tensors_or_a_parcel_of_them(app):
    for given in (np.arange(3, dtype=np.float32), torch.arange(3.0)):
        assert app.handle.infer.remote("echo", {"x": given}).result()["out_x"].tolist() == [0, 1, 2]
    parcel = app.handle.infer.remote("echo", Parcel({"x": torch.ones(2)})).result()
    assert parcel.open()["out_x"].tolist() == [1, 1]
    code = textwrap.dedent(COUNT_TO_THREE)
    responses = app.handle.options(stream=True).stream.remote("stream", {"code": [code]})
    assert [it["text"][0] for it in responses] == [b"0", b"1", b"2"]
    with pytest.raises(ferry.Error, match="missing") as refused:
        app.handle.infer.remote("missing", {}).result()
    assert refused.value.code == "NOT_FOUND"
    with pytest.raises(TypeError, match=r"handle\.infer\.remote"):
        app.handle.remote("echo", {}).result()


def test_a_mistake_shows_before_anything_starts(repository):
    with pytest.raises(ferry.Error, match="exit-timeout"):
        deployment(repository, settings={"exit_timeout": 1})
    with pytest.raises(TypeError, match="replicas"):
        deployment(repository, replicas=2)


def test_a_replica_has_only_the_devices_that_ray_gave_it(nodes, ingress, repository):
    add_model(repository, "script")
    devices = "__import__('tensorferry').backend('cuda').device_count()"
    question = f"[self.args['model_instance_kind'], {devices}]"
    for count, expected in ((1, ["GPU", 1]), (0, ["CPU", 0])):
        actor = {**nodes.near, "num_gpus": count}
        with running(ingress, "gpus", repository, ray_actor_options=actor) as endpoint:
            assert endpoint.evaluate(question) == expected


def test_serve_replaces_a_replica_whose_worker_cannot_come_back(ingress, repository, tmp_path):
    # The first server is barred from starting a second worker.
    barred = f"assert not os.path.exists(f'{tmp_path}/{{os.getppid()}}')"
    add_model(repository, "script", code=SCRIPTED.replace("self.args = args", barred))
    with running(ingress, "health", repository, health_check_period_s=0.2) as endpoint:
        worker, replica = endpoint.evaluate("[os.getpid(), os.getppid()]")
        (tmp_path / str(replica)).touch()
        os.kill(worker, signal.SIGKILL)
        eventually(lambda: not is_alive(replica))
        assert endpoint.evaluate("os.getppid()") != replica


def test_the_service_goes_on_when_a_node_is_killed_under_load(nodes, ingress, repository):
    add_model(repository, "script")
    assert nodes.far
    answers, stop = [], threading.Event()

    def load(endpoint):
        while not stop.is_set():
            number = len(answers)
            request = script(f"return [text(f'{number} {{os.getppid()}}')]")
            response = endpoint.fetch("/v2/models/script/infer", request)
            assert response.status != 200 or f'"{number} '.encode() in response.data
            answers.append(response.data.split(b" ")[-1] if response.status == 200 else None)

    def served_since(count):
        # A lost request fails only when the ingress notices, which may be much later.
        return [it for it in answers[count:] if it is not None]

    spread = {"num_replicas": 2, "max_replicas_per_node": 1}
    with running(ingress, "spread", repository, **spread) as endpoint, ThreadPoolExecutor() as pool:
        clients = [pool.submit(load, endpoint) for _ in range(4)]
        try:
            eventually(lambda: len(set(answers)) == 2)
            assert None not in answers
            nodes.kill_far()
            killed = len(answers)
            eventually(lambda: len(served_since(killed)) > 200)
        finally:
            stop.set()
        for client in clients:
            client.result()
    assert len(set(served_since(killed)[-100:])) == 1
    # Only a request that was on its way to that node, or there, is lost.
    assert answers.count(None) <= 2 * len(clients)
