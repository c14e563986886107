"""Published models through each backend, against the frameworks run directly."""

import re
import subprocess
import sys

import numpy as np
import onnxruntime
import openai
import pytest
import torch
import torchvision
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from support import ROOT, TIMEOUT
from support.frameworks import floats
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer

import tensorferry as ferry

sys.path.append(str(ROOT / "testing"))

import real_models


def test_the_embeddings_example_gives_what_minilm_gives_each_sentence_alone(tmp_path):
    real_models.add_embeddings(tmp_path)
    sentences = ["A cat sleeps.", "A kitten takes a nap.", "Prices have risen.", "", "é " * 40] * 4
    with ferry.Server(tmp_path, http_port=0) as server:
        client = openai.OpenAI(base_url=f"http://{server.http_address}/v1", api_key="unused")
        served = client.embeddings.create(model="embed", input=sentences).data
        answers = [server.infer("embed", {"text": [[it]]}) for it in sentences]
        vectors = [answer.wait(TIMEOUT)["embedding"][0] for answer in answers]
    assert np.array([it.embedding for it in served]) == pytest.approx(np.array(vectors), abs=1e-5)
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


def test_the_chat_example_interleaves_its_streams_and_says_what_transformers_does():
    questions = ["What is 2 + 2?", "Say hello."]
    printed = subprocess.check_output(
        [sys.executable, ROOT / "examples/chat/run.py", *questions], text=True
    )
    assert re.search("1+2+1+2|2+1+2+1", printed.splitlines()[0])
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    messages = [{"role": "user", "content": questions[0]}]
    prompt = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    tokens = model.generate(**prompt, max_new_tokens=40, do_sample=False)[
        0, prompt["input_ids"].numel() :
    ]
    assert f"{questions[0]}\n{tokenizer.decode(tokens, skip_special_tokens=True)}\n\n2. " in printed
