"""Adds two vectors."""

import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(
        self, requests: list[pb_utils.InferenceRequest]
    ) -> list[pb_utils.InferenceResponse]:
        return [self.add(request) for request in requests]

    def add(self, request: pb_utils.InferenceRequest) -> pb_utils.InferenceResponse:
        a, b = (tensor.as_numpy() for tensor in request.inputs())
        if a.shape != b.shape:
            error = pb_utils.TritonError(
                "a and b differ in length", pb_utils.TritonError.INVALID_ARG
            )
            return pb_utils.InferenceResponse(error=error)
        return pb_utils.InferenceResponse([pb_utils.Tensor("sum", a + b)])
