"""Real models in each backend's format, for the tests and the benchmark."""

import runpy
import shutil
import warnings
from pathlib import Path
from typing import Any

EMBEDDINGS = Path(__file__).parents[1] / "examples/embeddings"

RESNET_CONFIG = """
max_batch_size: 8
input { name: "x" data_type: TYPE_FP32 dims: [3, 224, 224] }
output { name: "OUTPUT__0" data_type: TYPE_FP32 dims: 1000 }
instance_group { kind: KIND_CPU }
"""


def add_embeddings(repository: Path) -> None:
    """The models of the example, with the files that it fetches."""
    shutil.copytree(EMBEDDINGS, repository, dirs_exist_ok=True)
    runpy.run_path(str(EMBEDDINGS / "run.py"))["fetch"](repository)


def add_resnets(repository: Path, network: Any) -> dict[str, Path]:
    """A ResNet-18 as the models `onnx`, `torchscript` and `pt2`. Returns the file of each."""
    import torch
    from torch.jit import _script

    files = {"onnx": "model.onnx", "torchscript": "model.pt", "pt2": "model.pt2"}
    paths = {name: repository / name / "1" / file for name, file in files.items()}
    for path in paths.values():
        path.parent.mkdir(parents=True)
        (path.parents[1] / "config.pbtxt").write_text(RESNET_CONFIG)
    example, shapes = (torch.ones(2, 3, 224, 224),), [{0: torch.export.Dim("batch")}]
    with warnings.catch_warnings(action="ignore"):
        program = torch.export.export(network, example, dynamic_shapes=shapes)
        torch.export.save(program, paths["pt2"])
        torch.onnx.export(program, f=paths["onnx"], output_names=["OUTPUT__0"], verbose=False)
        _script.script(network).save(str(paths["torchscript"]))
    return paths
