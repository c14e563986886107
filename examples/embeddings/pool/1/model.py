"""Averages each sentence's token vectors into one vector of length 1."""

from __future__ import annotations

import numpy as np

import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(
        self, requests: list[pb_utils.InferenceRequest]
    ) -> list[pb_utils.InferenceResponse]:
        return [self.answer(request) for request in requests]

    def answer(self, request: pb_utils.InferenceRequest) -> pb_utils.InferenceResponse:
        inputs = {it.name(): it.as_numpy() for it in request.inputs()}
        weights = inputs["attention_mask"][:, None, :].astype("float32")
        total = (weights @ inputs["last_hidden_state"])[:, 0]
        embedding = total / np.linalg.norm(total, axis=1, keepdims=True)
        return pb_utils.InferenceResponse([pb_utils.Tensor("embedding", embedding)])
