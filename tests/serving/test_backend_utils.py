"""`triton_python_backend_utils` with no server, as a model's own tests use it."""

import json
import logging

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import triton_python_backend_utils as pb


def request(*inputs, **options):
    return pb.InferenceRequest(
        inputs=inputs, requested_output_names=["y"], model_name="m", **options
    )


def test_a_tensor_shares_its_array():
    array = np.zeros((2, 3), np.float32)
    tensor = pb.Tensor("x", array)
    assert tensor.as_numpy() is array
    assert (tensor.name(), tensor.shape(), tensor.triton_dtype()) == ("x", [2, 3], 11)
    assert tensor.is_cpu()
    torch.from_dlpack(tensor)[0, 0] = 1
    torch.from_dlpack(tensor.to_dlpack())[0, 1] = 2
    assert array[0].tolist() == [1, 2, 0]


def test_numpys_other_names_for_a_type_are_the_same_type():
    assert pb.Tensor("x", np.zeros(1, np.longlong)).triton_dtype() == 9
    assert pb.Tensor("x", np.array([b"a"])).triton_dtype() == 13


def test_bf16_travels_by_dlpack_only():
    source = torch.tensor([1.5], dtype=torch.bfloat16)
    tensor = pb.Tensor.from_dlpack("x", torch.utils.dlpack.to_dlpack(source))
    assert torch.equal(torch.from_dlpack(tensor), source)
    with pytest.raises(pb.TritonModelException, match="BF16"):
        tensor.as_numpy()


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: pb.Tensor("", np.zeros(1)), "empty string"),
        (lambda: pb.Tensor("x", np.zeros(1, complex)), "dtype is not supported"),
        (lambda: pb.Tensor("x", np.zeros(1, object)).to_dlpack(), "string tensors"),
        (lambda: pb.Tensor.from_dlpack("x", [1]), "does not support DLPack"),
        (lambda: pb.InferenceResponse([None]), "should not be empty"),
        (lambda: pb.InferenceResponse(parameters={"a": []}), "values to have type"),
        (lambda: pb.InferenceResponse(parameters=[]), "got <class 'list'>"),
        (lambda: request(parameters=""), "got <class 'str'>"),
        (lambda: request().get_response_sender().send(), "must be provided"),
        (lambda: request().get_response_sender().send(flags=2), "Unsupported flag"),
        (lambda: pb.deserialize_bytes_tensor(b"\5\0\0\0ab"), "cut short"),
        (pb.get_model_dir, "needs a server"),
    ],
)
def test_misuse_raises_with_the_cause(make, cause):
    with pytest.raises(pb.TritonModelException, match=cause):
        make()


@pytest.mark.parametrize(
    ("argument", "wrong"),
    {
        "request_id": [1],
        "correlation_id": [],
        "inputs": ["", {}, [1]],
        "requested_output_names": ["y", [None], [1]],
        "model_name": [1],
        "model_version": ["1", 1.0, 2**63],
        "flags": ["1", -1, 2**32],
        "timeout": [1.5, -1],
        "preferred_memory": [1],
        "trace": [1],
    }.items(),
)
def test_an_argument_of_the_wrong_type_raises_as_in_triton(argument, wrong):
    right = {"inputs": [], "requested_output_names": [], "model_name": "m", "flags": np.int8(1)}
    assert pb.InferenceRequest(**right).flags() == 1
    for value in (None, *wrong):
        with pytest.raises(TypeError):
            pb.InferenceRequest(**right | {argument: value})


@pytest.mark.parametrize(
    "make",
    [
        lambda: pb.Tensor("", None),
        lambda: pb.Logger.log("a", None),
        lambda: pb.Logger.log("a", 1),
        lambda: pb.TritonError("a", None),
        lambda: pb.TritonError("a", 99),
        lambda: pb.InferenceResponse(""),
        lambda: pb.PreferredMemory(None),
        lambda: pb.MetricFamily("a", "a", None),
        lambda: request().set_flags(None),
        lambda: request().set_release_flags(None),
        lambda: request().exec(None),
    ],
)
def test_other_calls_check_their_types_too(make):
    with pytest.raises(TypeError):
        make()


def test_families_of_one_name_are_of_one_kind():
    first = pb.MetricFamily("one_kind", "first", pb.MetricFamily.COUNTER)
    with pytest.raises(pb.TritonModelException, match="different type"):
        pb.MetricFamily("one_kind", "second", pb.MetricFamily.GAUGE)
    del first
    assert pb.MetricFamily("one_kind", "second", pb.MetricFamily.GAUGE).Metric().value() == 0


def test_a_test_can_make_requests_and_read_what_was_sent():
    made = request(pb.Tensor("x", np.ones(1)), request_id="7", parameters={"a": 1})
    assert (made.request_id(), json.loads(made.parameters())) == ("7", {"a": 1})
    assert pb.get_input_tensor_by_name(made, "absent") is None and not made.is_cancelled()
    sender = made.get_response_sender()
    sender.send(pb.InferenceResponse(made.inputs()), pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
    assert sender.closed and pb.get_output_tensor_by_name(sender.responses[0], "x").shape() == [1]
    sender.cancelled = True
    assert made.is_cancelled()


def test_the_logger_falls_back_on_logging(caplog):
    pb.Logger.log("100%s", pb.Logger.WARNING)
    assert [(it.levelno, it.message) for it in caplog.records] == [(logging.WARNING, "100%s")]


@settings(derandomize=True, deadline=None)
@given(st.lists(st.binary(), min_size=1))
def test_byte_tensors_survive_their_wire_form(strings):
    wire = pb.serialize_byte_tensor(np.array(strings, object))
    assert pb.deserialize_bytes_tensor(wire).tolist() == strings


def test_a_config_can_be_added_to_but_not_contradicted():
    stated = {"name": "m", "max_batch_size": 4, "model_transaction_policy": {"decoupled": True}}
    config = pb.ModelConfig(json.dumps(stated))
    config.add_output({"name": "y", "data_type": "TYPE_FP32", "dims": (1,)})
    assert pb.get_output_config_by_name(config.as_dict(), "y")["dims"] == [1]
    assert pb.using_decoupled_model_transaction_policy(config.as_dict())
    for contradict in (
        lambda: config.set_max_batch_size(2),
        lambda: config.add_output({"name": "y", "data_type": "TYPE_FP32", "dims": [2]}),
        lambda: config.add_input({"name": "x"}),
        lambda: config.set_model_transaction_policy({"decoupled": False}),
    ):
        with pytest.raises(ValueError, match="model 'm'"):
            contradict()
