"""What the server tells a worker about its model before anything is imported."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Setup:
    model_name: str
    version_folder: str
    # The code to import: the model's own, or its backend's.
    file: str
    # The file that the config names, in the version's folder.
    model_file: str
    # The workers of one version share this folder, until the version is unloaded.
    cache_folder: str | None
    backend_config: dict[str, str]
    # A device backend's name, and a device's number.
    device: tuple[str, int] | None
    # The config named no kind, so the host will do as well.
    is_device_optional: bool
    # The code is to be read, and not run.
    check_only: bool


current: Setup
