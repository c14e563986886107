"""Models under the built-in backends, beside the same framework called in one process."""

import itertools
import json
import statistics
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from harness import Row, at_most, faster, isolated, timings
from suites.serving import JSON_LENGTH, OURS, TINY, Running, load, running

import real_models  # isort: skip

ROUNDS = 5
IMAGES = np.random.default_rng(0).random((8, 3, 224, 224), "float32")
WORDS = "please find a red train to the old harbour before noon for my two sisters".split()
SENTENCES = [
    " ".join(WORDS[start : start + length]) + "." for start in range(3) for length in range(5, 13)
]


def prepare(repository: Path) -> None:
    import onnx
    import torchvision

    real_models.add_embeddings(repository)
    real_models.add_resnets(repository, torchvision.models.resnet18().eval())
    graph = (
        '<ir_version: 9, opset_import: ["": 20]> tiny (float[4] x) => (float[4] y) { y = Relu(x) }'
    )
    (repository / "tiny/1").mkdir(parents=True)
    onnx.save(onnx.parser.parse_model(graph), repository / "tiny/1/model.onnx")


def rate(step: Callable[[], object]) -> float:
    return 1 / statistics.mean(timings(step, 3))


def resnet_by_onnxruntime(repository: Path) -> float:
    import onnxruntime

    session = onnxruntime.InferenceSession(repository / "onnx/1/model.onnx")
    return rate(lambda: session.run(None, {"x": IMAGES}))


def resnet_by_torch(repository: Path) -> float:
    import torch
    from torch.jit import _serialization

    module = _serialization.load(repository / "torchscript/1/model.pt")
    with torch.inference_mode():
        return rate(lambda: module(torch.from_numpy(IMAGES)))


def minilm_by_onnxruntime(repository: Path) -> float:
    """With no padding, which one sentence at a time does not need."""
    import onnxruntime
    from tokenizers import Tokenizer

    session = onnxruntime.InferenceSession(repository / "minilm/1/model.onnx")
    tokenizer = Tokenizer.from_file(str(repository / "tokenize/1/tokenizer.json"))
    tokenizer.no_padding()
    sentences = itertools.cycle(SENTENCES)

    def embed() -> object:
        ids = np.array([tokenizer.encode(next(sentences)).ids])
        inputs = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
        mean = session.run(None, inputs)[0][0].mean(0)
        return mean / np.linalg.norm(mean)

    return rate(embed)


def at(server: Running, model: str) -> Running:
    return replace(server, path=f"/v2/models/{model}/infer")


def resnet_served(server: Running, model: str) -> float:
    """Two clients, so that one's upload overlaps the other's run."""
    described = {"name": "x", "datatype": "FP32", "shape": IMAGES.shape}
    inputs = [described | {"parameters": {"binary_data_size": IMAGES.nbytes}}]
    head = json.dumps({"inputs": inputs, "parameters": {"binary_data_output": True}}).encode()
    headers = {JSON_LENGTH: str(len(head))}
    return load(at(server, model), 2, head + IMAGES.tobytes(), seconds=5, **headers)[0]


def minilm_served(server: Running) -> float:
    inputs = (
        {"name": "text", "datatype": "BYTES", "shape": [1, 1], "data": [it]} for it in SENTENCES
    )
    request = {"parameters": {"binary_data_output": True}}
    bodies = [json.dumps(request | {"inputs": [it]}).encode() for it in inputs]
    return load(at(server, "embed"), 16, bodies)[0]


def in_turn(ours: Callable[[], float], peer: Callable[[], float]) -> tuple[float, float]:
    """The figures of the round whose ratio is the median."""
    rounds = [(ours(), peer()) for _ in range(ROUNDS)]
    return sorted(rounds, key=lambda it: it[0] / it[1])[ROUNDS // 2]


def cold_start(count: int) -> float:
    """Until the first answer, with that many more models in the repository."""
    with tempfile.TemporaryDirectory() as folder:
        for number in range(count):
            (version := Path(folder, f"model_{number}", "1")).mkdir(parents=True)
            (version / "model.py").touch()
        flags = [
            f"--model-repository={folder}",
            "--model-control-mode=on-demand",
            "--model-idle-secs=60",
        ]
        with running(OURS, flags=flags) as server:
            return server.cold_start


def rows() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        repository = Path(folder)
        isolated(lambda: prepare(repository), 600)
        flags = [f"--model-repository={repository}"]
        with running(OURS, "onnx", "torchscript", "embed", "tiny", flags=flags) as server:
            for model, direct in (
                ("onnx", resnet_by_onnxruntime),
                ("torchscript", resnet_by_torch),
            ):
                figures = in_turn(
                    lambda model=model: resnet_served(server, model),
                    lambda direct=direct: isolated(lambda: direct(repository)),
                )
                yield Row(
                    f"ResNet-18, {model}, batches of 8",
                    *figures,
                    "in one process",
                    faster(0.95),
                    "/s",
                )
            figures = in_turn(
                lambda: minilm_served(server),
                lambda: isolated(lambda: minilm_by_onnxruntime(repository)),
            )
            yield Row(
                "MiniLM, short sentences, 16 clients",
                *figures,
                "in one process, singly",
                faster(1.5),
                "/s",
            )
            figures = in_turn(
                lambda: load(at(server, "tiny"), 16, TINY.encode())[0],
                lambda: load(server, 16, TINY.encode())[0],
            )
            yield Row(
                "tiny ONNX model, concurrency 16",
                *figures,
                "our Python identity",
                faster(0.6),
                "/s",
            )
    yield Row("1,000 models on demand, start to first answer", cold_start(1000), target=at_most(2))
