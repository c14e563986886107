"""Models under the built-in backends, beside the same framework called in one process."""

import itertools
import json
import os
import shutil
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from harness import Row, at_most, faster, isolated, timings
from suites.serving import JSON_LENGTH, OURS, TINY, Running, load, running

import real_models  # isort: skip

ROUNDS = 5
BATCHES = 12
IMAGES = np.random.default_rng(0).random((8, 3, 224, 224), "float32")
WORDS = "please find a red train to the old harbour before noon for my two sisters".split()
SENTENCES = [
    " ".join(WORDS[start : start + length]) + "." for start in range(3) for length in range(5, 13)
]


def prepare(repository: Path) -> None:
    import onnx
    import torchvision

    real_models.add_embeddings(repository)
    # The same threads, as one instance for each core.
    shutil.copytree(repository / "minilm", repository / "minilm_per_core")
    with (repository / "minilm_per_core/config.pbtxt").open("a") as config:
        config.write('parameters { key: "intra_op_thread_count" value { string_value: "1" } }')
        config.write(f"instance_group {{ kind: KIND_CPU count: {len(os.sched_getaffinity(0))} }}")
    ensemble = (repository / "embed/config.pbtxt").read_text().replace("minilm", "minilm_per_core")
    (repository / "embed_per_core").mkdir()
    (repository / "embed_per_core/config.pbtxt").write_text(ensemble)
    real_models.add_resnets(repository, torchvision.models.resnet18().eval())
    for name, dims in (("tiny", "rows, 4"), ("tiny_unbatched", "1, 4")):
        graph = f"tiny (float[{dims}] x) => (float[{dims}] y) {{ y = Relu(x) }}"
        model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 20]> {graph}')
        (repository / name / "1").mkdir(parents=True)
        onnx.save(model, repository / name / "1/model.onnx")


def rate(step: Callable[[], object]) -> float:
    return 1 / statistics.mean(timings(step, 2, BATCHES))


def resnet_by_onnxruntime(repository: Path) -> float:
    import onnxruntime

    session = onnxruntime.InferenceSession(repository / "onnx/1/model.onnx")
    return rate(lambda: session.run(None, {"x": IMAGES}))


def resnet_by_torch(repository: Path) -> float:
    import torch
    from torch.jit import _serialization

    with warnings.catch_warnings(action="ignore"):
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
    """Two clients, so that one's upload overlaps the other's run. wrk's count of whole requests in
    a fixed time would be too coarse."""
    described = {"name": "x", "datatype": "FP32", "shape": IMAGES.shape}
    inputs = [described | {"parameters": {"binary_data_size": IMAGES.nbytes}}]
    head = json.dumps({"inputs": inputs, "parameters": {"binary_data_output": True}}).encode()
    body, headers = head + IMAGES.tobytes(), {JSON_LENGTH: str(len(head))}

    def ask(_: int) -> float:
        at(server, model).post(body, headers)
        return time.perf_counter()

    with ThreadPoolExecutor(2) as clients:
        ends = sorted(clients.map(ask, range(BATCHES + 4)))[3:]
    return BATCHES / (ends[-1] - ends[0])


def minilm_served(server: Running, model: str) -> float:
    inputs = (
        {"name": "text", "datatype": "BYTES", "shape": [1, 1], "data": [it]} for it in SENTENCES
    )
    request = {"parameters": {"binary_data_output": True}}
    bodies = [json.dumps(request | {"inputs": [it]}).encode() for it in inputs]
    return load(at(server, model), 16, bodies)[0]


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
        repository, tiny = Path(folder), TINY.replace("[4]", "[1, 4]").encode()
        isolated(partial(prepare, repository), 600)
        models = "onnx", "torchscript", "embed", "embed_per_core", "tiny", "tiny_unbatched"
        with running(OURS, *models, flags=[f"--model-repository={repository}"]) as server:
            for case, served, direct, times in [
                (
                    "ResNet-18 as ONNX, batches of 8",
                    partial(resnet_served, server, "onnx"),
                    resnet_by_onnxruntime,
                    0.95,
                ),
                (
                    "ResNet-18 as TorchScript, batches of 8",
                    partial(resnet_served, server, "torchscript"),
                    resnet_by_torch,
                    0.95,
                ),
                (
                    "MiniLM, short sentences from 16 clients",
                    partial(minilm_served, server, "embed"),
                    minilm_by_onnxruntime,
                    1.5,
                ),
                (
                    "the same with one single-threaded instance a core",
                    partial(minilm_served, server, "embed_per_core"),
                    minilm_by_onnxruntime,
                    1.5,
                ),
            ]:
                figures = in_turn(served, partial(isolated, partial(direct, repository)))
                yield Row(case, *figures, "in one process", faster(times), "/s")
            for case, model in [
                ("tiny ONNX model with no config, concurrency 16", "tiny"),
                ("the same with a fixed shape, so no batches", "tiny_unbatched"),
            ]:
                figures = in_turn(
                    lambda model=model: load(at(server, model), 16, tiny)[0],
                    lambda: load(server, 16, TINY.encode())[0],
                )
                yield Row(case, *figures, "our Python identity", faster(0.6), "/s")
    yield Row("1,000 models on demand, start to first answer", cold_start(1000), target=at_most(2))
