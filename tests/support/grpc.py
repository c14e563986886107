"""gRPC requests for scripted models, and summaries of their responses."""

import textwrap

from tritonclient.grpc.service_pb2 import ModelInferRequest


def scripted(code, model="stream", id="", **flags):
    """A gRPC request for a scripted model."""
    request = ModelInferRequest(model_name=model, id=id)
    described = request.inputs.add(name="code", datatype="BYTES", shape=[1])
    described.contents.bytes_contents.append(textwrap.dedent(code).encode())
    for name, value in flags.items():
        request.parameters[name].bool_param = value
    return request


def summary(message):
    """The id, the text or the error, and the final flag of a streamed response."""
    response = message.infer_response
    text = response.raw_output_contents[0][4:].decode() if response.outputs else None
    final = response.parameters["triton_final_response"].bool_param
    return response.id, f"error: {message.error_message}" if message.error_message else text, final
