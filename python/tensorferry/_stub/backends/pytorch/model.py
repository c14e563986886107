"""Chooses the runner for a file of PyTorch's, and tries those that do not describe themselves."""

import zipfile
from pathlib import Path

from tensorferry._stub.backends import cache
from tensorferry._stub.backends.base import FrameworkModel
from tensorferry._stub.backends.completion import is_complete
from tensorferry._stub.backends.ports import Config
from tensorferry._stub.backends.pytorch.exported import CompiledRunner, ExportedRunner
from tensorferry._stub.backends.pytorch.modules import ModuleRunner, ScriptRunner
from tensorferry._stub.backends.pytorch.runner import TorchRunner
from tensorferry._stub.execution import PlainError


def runner_class(file: Path) -> type[TorchRunner]:
    if file.suffix == ".py":
        return ModuleRunner
    try:
        with zipfile.ZipFile(file) as archive:
            cache.check_once("checksums", lambda: _check_sums(archive))
            names = [name.partition("/")[2] for name in archive.namelist()]
    except zipfile.BadZipFile as error:
        raise PlainError(f"it is damaged, cut short, or no archive of torch's: {error}") from None
    if "constants.pkl" in names:
        return ScriptRunner
    if "data.pkl" in names:
        raise PlainError(
            "it is from torch.save, and has no code; export the model, or put its class in "
            'model.py and set runtime: "model.py"'
        )
    is_compiled = any(name.startswith("data/aotinductor/") for name in names)
    return CompiledRunner if is_compiled else ExportedRunner


def _check_sums(archive: zipfile.ZipFile) -> None:
    """torch does not, so it would load damaged weights. It can be told to write no sums."""
    for member in filter(lambda it: it.CRC, archive.infolist()):
        with archive.open(member) as data:
            while data.read(1 << 20):
                pass


class TritonPythonModel(FrameworkModel):
    @staticmethod
    def open(file: Path, config: Config) -> TorchRunner:
        kind = runner_class(file)
        if kind is not ExportedRunner:
            if not is_complete(config):
                raise PlainError(
                    "this kind of file does not describe its inputs and outputs, so config.pbtxt "
                    "must give the name, data_type and dims of each"
                )
            # On a runner of its own, since the model may write its buffers.
            cache.check_once("trial", lambda: kind(file, config).try_out())
        return kind(file, config)
