"""Published models through each backend, against the frameworks run directly."""

import sys

import numpy as np
import onnxruntime
import pytest
import torch
import torchvision
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from support import ROOT, TIMEOUT
from support.frameworks import floats
from tokenizers import Tokenizer

import tensorferry as ferry

sys.path.append(str(ROOT / "testing"))

import real_models


def test_the_embeddings_example_gives_what_minilm_gives_each_sentence_alone(tmp_path):
    real_models.add_embeddings(tmp_path)
    sentences = ["A cat sleeps.", "A kitten takes a nap.", "Prices have risen.", "", "é " * 40] * 4
    with ferry.Server(tmp_path) as server:
        answers = [server.infer("embed", {"text": [[it]]}) for it in sentences]
        vectors = [answer.wait(TIMEOUT)["embedding"][0] for answer in answers]
    session = onnxruntime.InferenceSession(tmp_path / "minilm/1/model.onnx")
    tokenizer = Tokenizer.from_file(str(tmp_path / "tokenize/1/tokenizer.json"))
    tokenizer.no_padding()
    for sentence, vector in zip(sentences, vectors, strict=True):
        ids = np.array([tokenizer.encode(sentence).ids])
        inputs = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
        mean = session.run(None, inputs)[0][0].mean(0)
        assert vector == pytest.approx(mean / np.linalg.norm(mean), abs=1e-5)
    assert vectors[0] @ vectors[1] > 0.5 > vectors[0] @ vectors[2]


def test_resnet_18_gives_torchs_results_as_onnx_torchscript_and_pt2(tmp_path):
    weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    (network := torchvision.models.resnet18().eval()).load_state_dict(weights)
    models, images = real_models.add_resnets(tmp_path, network), floats(3, 3, 224, 224)
    expected = network(torch.from_numpy(images)).detach().numpy()
    with ferry.Server(tmp_path) as server:
        for model in models:
            for rows in (3, 1):
                logits = server.infer(model, {"x": images[:rows]}).wait(TIMEOUT)["OUTPUT__0"]
                assert logits == pytest.approx(expected[:rows], abs=1e-3), model
