"""Streams a text back, word by word."""

import asyncio

import numpy as np

import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    async def execute(self, requests: list[pb_utils.InferenceRequest]) -> None:
        for request in requests:
            sender = request.get_response_sender()
            for word in request.inputs()[0].as_numpy()[0].split():
                if sender.is_cancelled():
                    break
                tensor = pb_utils.Tensor("word", np.array([word], dtype=object))
                sender.send(pb_utils.InferenceResponse([tensor]))
                await asyncio.sleep(0.2)
            sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
