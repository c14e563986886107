"""Runs a signature of a SavedModel with TensorFlow."""

from pathlib import Path
from typing import Any

import numpy as np

from tensorferry._stub.backends.base import FrameworkModel
from tensorferry._stub.backends.ports import FREE, Config, Port, datatype
from tensorferry._stub.backends.runner import Runner, import_framework
from tensorferry._stub.execution import PlainError

tf = import_framework("tensorflow", "tensorflow")


def _ports(specs: dict[str, Any]) -> list[Port]:
    ports = []
    for name, spec in sorted(specs.items()):
        shape = (
            None
            if spec.shape.rank is None
            else tuple(FREE if it is None else it for it in spec.shape)
        )
        element = spec.dtype.name
        # NumPy has no such type.
        ports.append(Port(name, element if element == "bfloat16" else datatype(element), shape))
    return ports


class SavedModelRunner(Runner):
    _is_configured = False

    def __init__(self, file: Path, config: Config) -> None:
        super().__init__(file, config)
        if not file.is_dir():
            raise PlainError("it is no SavedModel folder; convert it with tf.saved_model.save")
        if not SavedModelRunner._is_configured:
            self._configure()
        tag = self.setting("TF_GRAPH_TAG")
        # The signatures do not keep the variables alive.
        self._model = tf.saved_model.load(str(file), tags=tag.split(",") if tag else None)
        names = list(self._model.signatures)
        name = self.setting("TF_SIGNATURE_DEF") or (
            names[0] if len(names) == 1 else "serving_default"
        )
        if name not in names:
            raise PlainError(
                f"it has no signature '{name}'; set TF_SIGNATURE_DEF to one of {names}"
            )
        self._function = self._model.signatures[name]
        # Only this has the signature's own names; the others have been made into identifiers.
        keywords = self._function._arg_keywords
        # The inputs end with the variables.
        self.inputs = _ports(dict(zip(keywords, self._function.inputs, strict=False)))
        self.outputs = _ports(self._function.structured_outputs)

    def _configure(self) -> None:
        """TensorFlow takes these settings only before its first use."""
        SavedModelRunner._is_configured = True
        tf.config.threading.set_intra_op_parallelism_threads(self.number("TF_NUM_INTRA_THREADS", 0))
        tf.config.threading.set_inter_op_parallelism_threads(self.number("TF_NUM_INTER_THREADS", 0))
        gpus = tf.config.list_physical_devices("GPU")
        gpu = self.choose_gpu(None if gpus else "tensorflow finds no GPU")
        tf.config.set_visible_devices([] if gpu is None else [gpus[gpu]], "GPU")
        if gpu is not None:
            # By default it takes all of the GPU's memory, and leaves other models none.
            tf.config.experimental.set_memory_growth(gpus[gpu], True)

    def run(self, inputs: dict[str, Any], outputs: list[str]) -> list[Any]:
        results = self._function(**{name: tf.convert_to_tensor(it) for name, it in inputs.items()})
        # A scalar string comes as bytes, whose trailing zeros NumPy's own string type would drop.
        return [
            np.asarray(results[it].numpy(), object if results[it].dtype == tf.string else None)
            for it in outputs
        ]


class TritonPythonModel(FrameworkModel):
    open = SavedModelRunner
