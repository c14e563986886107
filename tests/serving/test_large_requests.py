"""gRPC inputs that go straight into the arena, and requests with very many tensors."""

import grpc
import numpy as np
import pytest
from support import MIB, TIMEOUT
from support.serving import add_model, echoed, tensor
from tritonclient.grpc import service_pb2

RANDOM = np.random.default_rng(0)


def request(name="r", **sizes):
    message = service_pb2.ModelInferRequest(model_name="echo", id=name)
    for datatype, size in sizes.items():
        each = {"UINT8": 1, "FP16": 2, "INT64": 8}[datatype]
        message.inputs.add(name=datatype, datatype=datatype, shape=[1, size // each])
        message.raw_input_contents.append(RANDOM.bytes(size))
    return message


def is_echo(message, response):
    given = zip(message.inputs, message.raw_input_contents, strict=True)
    found = zip(response.outputs, response.raw_output_contents, strict=True)
    return {f"out_{it.name}": raw for it, raw in given} == {it.name: raw for it, raw in found}


@pytest.mark.parametrize(
    "sizes", [(MIB + 1, 0, 8), (3, 2 * MIB, MIB), (16385, 16384, 16392)], ids=str
)
def test_large_and_small_inputs_arrive_whole_in_any_order_of_fields(server, stub, sizes):
    message = request(**dict(zip(("UINT8", "FP16", "INT64"), sizes, strict=True)))
    assert is_echo(message, stub.ModelInfer(message, TIMEOUT))
    # Protobuf allows a field after the elements, and the last value of one counts.
    late = service_pb2.ModelInferRequest(id="late").SerializeToString()
    with grpc.insecure_channel(server.grpc) as channel:
        call = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
        response = service_pb2.ModelInferResponse.FromString(
            call(message.SerializeToString() + late)
        )
    assert response.id == "late" and is_echo(message, response)


def test_a_stream_goes_on_after_a_large_request_that_is_refused(stub):
    unknown, swapped, good = (request(it, UINT8=MIB, INT64=MIB // 2) for it in "abc")
    unknown.inputs[1].name = "unknown"
    swapped.raw_input_contents.reverse()
    answers = list(stub.ModelStreamInfer(iter([unknown, swapped, good]), TIMEOUT))
    assert [it.infer_response.id for it in answers] == ["a", "b", "c"]
    assert "unexpected inference input" in answers[0].error_message
    assert "byte size mismatch" in answers[1].error_message
    assert is_echo(good, answers[2].infer_response)


def test_each_of_many_tensors_is_found_by_its_name(repository, serve):
    code = """
    def execute(self, requests):
        find = lambda name: pb.get_input_tensor_by_name(requests[0], name)
        assert find("absent") is None
        names = [it.name() for it in requests[0].inputs()]
        outputs = [pb.Tensor("out_" + it, find(it).as_numpy()) for it in names]
        response = pb.InferenceResponse(outputs)
        assert pb.get_output_tensor_by_name(response, "out_7").as_numpy() == 7
        return [response]
    """
    add_model(repository, "wide", "".join(echoed(it, "INT32", [1]) for it in range(300)), code)
    server, order = serve(), RANDOM.permutation(300).tolist()
    inputs = [tensor(str(it), "INT32", [1], [it]) for it in order]
    wanted = [{"name": f"out_{it}"} for it in order[::-2]]
    outputs = server.ask("wide/infer", {"inputs": inputs, "outputs": wanted})[1]["outputs"]
    assert {it["name"]: it["data"] for it in outputs} == {f"out_{it}": [it] for it in order[::-2]}
    assert "already exists" in server.ask("wide/infer", {"inputs": inputs + inputs[:1]})[1]["error"]
    assert (
        f"input(s) ['{order[0]}']" in server.ask("wide/infer", {"inputs": inputs[1:]})[1]["error"]
    )
