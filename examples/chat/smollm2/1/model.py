"""Chats with SmolLM2, in several streams at once. It needs `pip install torch transformers`."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Iterator
from dataclasses import dataclass, field, fields

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import triton_python_backend_utils as pb_utils

FINAL = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL


@dataclass
class Sampling:
    """The fields that this model honours. Any other is an error, so that none is ignored."""

    max_tokens: int = 256
    temperature: float = 1.0
    top_p: float = 1.0
    seed: int | None = None
    stop: list[str] = field(default_factory=list)

    @classmethod
    def parse(cls, text: str) -> Sampling:
        given = json.loads(text)
        # Many clients send these, with a value that changes nothing.
        for name in ("frequency_penalty", "presence_penalty", "logit_bias"):
            if not given.get(name):
                given.pop(name, None)
        if unknown := given.keys() - {it.name for it in fields(cls)}:
            raise ValueError(f"this model does not support {', '.join(sorted(unknown))}")
        return cls(**given)

    def choose(self, logits: torch.Tensor, generator: torch.Generator) -> int:
        if self.temperature == 0:
            return int(logits.argmax())
        odds, tokens = (logits / self.temperature).softmax(0).sort(descending=True)
        odds[1:][odds.cumsum(0)[:-1] >= self.top_p] = 0
        return int(tokens[torch.multinomial(odds, 1, generator=generator)])


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        checkpoint = json.loads(args["model_config"])["parameters"]["checkpoint"]["string_value"]
        # The server finds the chat template under this name.
        self.tokenizer = AutoTokenizer.from_pretrained(checkpoint)
        self.model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32).eval()

    async def execute(self, requests: list[pb_utils.InferenceRequest]) -> None:
        for request in requests:
            sender = request.get_response_sender()
            try:
                for response in self.responses(request):
                    sender.send(response)
                    # The other streams now make a token each.
                    await asyncio.sleep(0)
                    if sender.is_cancelled():
                        break
            except (TypeError, ValueError) as cause:
                error = pb_utils.TritonError(str(cause), pb_utils.TritonError.INVALID_ARG)
                sender.send(pb_utils.InferenceResponse(error=error))
            sender.send(flags=FINAL)

    def responses(self, request: pb_utils.InferenceRequest) -> Iterator[pb_utils.InferenceResponse]:
        """One for each token."""
        inputs = {it.name(): it.as_numpy().item().decode() for it in request.inputs()}
        sampling = Sampling.parse(inputs.get("sampling_parameters", "{}"))
        prompt = self.tokenizer.encode(inputs["text_input"])
        longest = self.model.config.max_position_embeddings
        if not prompt or not 0 < sampling.max_tokens <= longest - len(prompt):
            raise ValueError(f"the prompt and max_tokens must be above 0, and fit {longest} tokens")
        tokens, sent, reason = list[int](), 0, ""
        for token in self.tokens(prompt, sampling):
            tokens.append(token)
            text = self.tokenizer.decode(tokens, skip_special_tokens=True)
            stops = [text.index(stop) for stop in sampling.stop if stop in text]
            if stops or token == self.tokenizer.eos_token_id:
                text, reason = text[: min(stops, default=len(text))], "stop"
            elif len(tokens) == sampling.max_tokens:
                reason = "length"
            else:
                # The end may be half a character, or the start of a stop sequence.
                held = max(map(len, sampling.stop), default=1) - 1
                text = text.rstrip("\ufffd")
                text = text[: max(sent, len(text) - held)]
            output = pb_utils.Tensor("text_output", np.array([text[sent:]], dtype=object))
            counts = {"num_input_tokens": len(prompt), "num_output_tokens": 1}
            yield pb_utils.InferenceResponse(
                [output], parameters={"finish_reason": reason, **counts}
            )
            if reason:
                return
            sent = len(text)

    @torch.inference_mode()
    def tokens(self, prompt: list[int], sampling: Sampling) -> Iterator[int]:
        unseen, cache, generator = prompt, None, torch.Generator()
        generator.manual_seed(generator.seed() if sampling.seed is None else sampling.seed)
        while True:
            step = self.model(torch.tensor([unseen]), past_key_values=cache, logits_to_keep=1)
            token = sampling.choose(step.logits[0, -1], generator)
            yield token
            unseen, cache = [token], step.past_key_values
