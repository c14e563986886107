import grpc
import pytest
from support.scheduling import add_scheduling_models
from support.serving import add_common_models, serving
from tritonclient.grpc.service_pb2_grpc import GRPCInferenceServiceStub


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """One server for all the tests that leave it as they found it."""
    folder = tmp_path_factory.mktemp("common")
    add_common_models(folder / "models")
    with serving(folder / "models", "--stream-buffer-size=1000000") as server:
        yield server
        assert "restarting" not in server.log


@pytest.fixture(scope="session")
def scheduled(tmp_path_factory):
    """The same for the models that tell how they were scheduled, with shared memory allowed."""
    folder = tmp_path_factory.mktemp("scheduled")
    add_scheduling_models(folder / "models")
    with serving(folder / "models", "--allow-client-shm") as server:
        yield server


@pytest.fixture
def stub(server):
    with grpc.insecure_channel(server.grpc, [("grpc.max_receive_message_length", -1)]) as channel:
        yield GRPCInferenceServiceStub(channel)
