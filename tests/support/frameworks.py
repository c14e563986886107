"""Models in the frameworks' own formats, and requests with arrays."""

import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import tritonclient.http as httpclient
from onnx import helper, numpy_helper
from tritonclient.utils import np_to_triton_dtype

# Waits for a whole batch, so that a test knows its requests were joined.
BATCH_OF_FOUR = "max_batch_size: 4 dynamic_batching { max_queue_delay_microseconds: 20000000 }\n"


def version_folder(repository, name, config=None):
    (folder := Path(repository, name, "1")).mkdir(parents=True)
    if config is not None:
        (folder.parent / "config.pbtxt").write_text(config)
    return folder


def port(side, name, dims, datatype="FP32", more=""):
    return f'{side} {{ name: "{name}" data_type: TYPE_{datatype} dims: {dims} {more} }}\n'


def add_onnx(repository, name, text, config=None, weights=None, file="model.onnx", **options):
    """`text` is a graph in ONNX's own syntax."""
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 20]> graph {text}')
    model.graph.initializer.extend(
        numpy_helper.from_array(array, key) for key, array in (weights or {}).items()
    )
    path = version_folder(repository, name, config) / file
    path.parent.mkdir(exist_ok=True)
    onnx.save(
        helper.make_model(model.graph, ir_version=9, opset_imports=model.opset_import),
        path,
        **options,
    )
    return path


def add_script(repository, name, module, config, freeze=False):
    """torch has moved TorchScript's functions into private modules."""
    from torch.jit import _freeze, _script

    path = version_folder(repository, name, config) / "model.pt"
    with warnings.catch_warnings(action="ignore"):
        scripted = _script.script(module)
        (_freeze.freeze(scripted.eval()) if freeze else scripted).save(str(path))
    return path


def infer(server, model, outputs=None, options=None, /, **arrays):
    """The outputs by name, through Triton's own client."""
    inputs = [
        httpclient.InferInput(name, it.shape, np_to_triton_dtype(it.dtype)).set_data_from_numpy(it)
        for name, it in arrays.items()
    ]
    wanted = outputs and [httpclient.InferRequestedOutput(it) for it in outputs]
    with httpclient.InferenceServerClient(server.http, network_timeout=120) as client:
        result = client.infer(model, inputs, outputs=wanted, **(options or {}))
    return {it["name"]: result.as_numpy(it["name"]) for it in result.get_response()["outputs"]}


def at_once(function, *arguments):
    """Each call's result or exception."""
    with ThreadPoolExecutor(len(arguments)) as pool:
        futures = [pool.submit(function, it) for it in arguments]
    return [it.exception() or it.result() for it in futures]


def executions(server, model):
    return int(server.ask(f"{model}/stats")[1]["model_stats"][0]["execution_count"])


def workers(server, model):
    names = {pid: Path(f"/proc/{pid}/cmdline").read_text() for pid in server.children()}
    return sorted(pid for pid, command in names.items() if f"\0{model}_0" in command)


def memory(pids, measure="Pss"):
    lines = [
        it for pid in pids for it in Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
    ]
    return 1024 * sum(int(it.split()[1]) for it in lines if it.startswith(f"{measure}:"))


def bytes_read(pid):
    return int(Path(f"/proc/{pid}/io").read_text().split()[1])


def floats(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype("float32")
