"""A `DataLoader` that collates into the arena, and its parts. Importing this imports torch.

>>> from tensorferry.torch import DataLoader
>>> [batch.tolist() for batch in DataLoader(range(4), batch_size=2, num_workers=1)]
[[0, 1], [2, 3]]
"""

from tensorferry._interop.torch_collation import collate
from tensorferry.torch._loader import DataLoader
from tensorferry.torch._modules import share_
from tensorferry.torch._stats import LoaderStats

__all__ = ["DataLoader", "LoaderStats", "collate", "share_"]
