"""Our DataLoader beside torch's, each with two workers, which persist unless a row says not."""

import io
import itertools
import statistics
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils import data

from harness import Row, faster, median_time, side_by_side, within
from tensorferry.torch import DataLoader


class Constant(data.Dataset):
    """It costs nothing, so only the loader is measured."""

    def __init__(self, shape: tuple[int, ...], length: int) -> None:
        self.sample, self.length = torch.from_numpy(np.ones(shape, np.float32)), length

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.sample, index


class Photographs(data.Dataset):
    """Decodes a 500x375 JPEG, scales it to 224x224 and converts it to floats."""

    def __init__(self, length: int) -> None:
        coarse = np.random.default_rng(0).integers(0, 256, (75, 100, 3), np.uint8)
        Image.fromarray(coarse).resize((500, 375)).save(file := io.BytesIO(), "JPEG", quality=90)
        self.jpeg, self.length = file.getvalue(), length

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        image = Image.open(io.BytesIO(self.jpeg)).resize((224, 224), Image.Resampling.BILINEAR)
        pixels = torch.from_numpy(np.array(image)).permute(2, 0, 1).contiguous()
        return pixels.float().div_(255), index


def batches_a_second(loader_class: Any, dataset: data.Dataset, options: dict[str, Any]) -> float:
    loader = loader_class(dataset, **{"num_workers": 2, "persistent_workers": True, **options})

    def epoch() -> None:
        for samples, _ in loader:
            samples.view(-1)[-1].item()

    return len(loader) / median_time(epoch, seconds=0.3, least=3)


def time_to_first_batch(skipped: int) -> float:
    """From a new shuffled loader to its first batch, with the state after `skipped` batches."""
    make = partial(DataLoader, range(32 * 20_000), batch_size=32, shuffle=True, num_workers=2)
    loader = make()
    for _ in itertools.islice(loader, skipped):
        pass
    state, times = loader.state_dict(), []
    for _ in range(7):
        started = time.perf_counter()
        (loader := make()).load_state_dict(state if skipped else {})
        next(batches := iter(loader))
        times.append(time.perf_counter() - started)
        del batches
    return statistics.median(times)


def rows() -> Iterator[Row]:
    large, tiny = Constant((3, 224, 224), 64 * 24), Constant((16,), 8 * 200)
    afresh = {"batch_size": 8, "persistent_workers": False}
    cases = [
        ("64x3x224x224 float32, trivial dataset", large, {"batch_size": 64}, 5),
        ("8x16 float32, trivial dataset", tiny, {"batch_size": 8}, 1),
        ("the same, new workers for every 20 batches", Constant((16,), 8 * 20), afresh, 1),
        ("32 JPEGs, decoded and scaled", Photographs(32 * 8), {"batch_size": 32}, 1),
    ]
    loaders = {"ours": DataLoader, "torch": data.DataLoader}
    for case, dataset, options, target in cases:
        rates = side_by_side(
            {name: partial(batches_a_second, it, dataset, options) for name, it in loaders.items()}
        )
        yield Row(case, rates["ours"], rates["torch"], "torch DataLoader", faster(target), "/s")
    times = side_by_side(
        {batch: partial(time_to_first_batch, int(batch)) for batch in ("10000", "0")}
    )
    yield Row(
        "resuming at batch 10,000 of 20,000",
        times["10000"],
        times["0"],
        "starting afresh",
        within(2),
    )
