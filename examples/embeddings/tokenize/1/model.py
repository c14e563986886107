"""Turns sentences into the token ids that MiniLM takes."""

from __future__ import annotations

from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

import triton_python_backend_utils as pb_utils

FIELDS = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        self.tokenizer = Tokenizer.from_file(str(Path(pb_utils.get_model_dir(), "tokenizer.json")))
        self.tokenizer.enable_truncation(256)
        # Only requests of one length can share a batch, so lengths are rounded up.
        self.tokenizer.enable_padding(pad_to_multiple_of=4)

    def execute(
        self, requests: list[pb_utils.InferenceRequest]
    ) -> list[pb_utils.InferenceResponse]:
        return [self.answer(request) for request in requests]

    def answer(self, request: pb_utils.InferenceRequest) -> pb_utils.InferenceResponse:
        sentences = [it.decode(errors="replace") for it in request.inputs()[0].as_numpy().flat]
        encodings = self.tokenizer.encode_batch(sentences)
        return pb_utils.InferenceResponse(
            pb_utils.Tensor(name, np.array([getattr(it, field) for it in encodings], "int64"))
            for name, field in FIELDS.items()
        )
