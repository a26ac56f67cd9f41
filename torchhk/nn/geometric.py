"""A PyTorch Geometric transform. It needs the `geometric` extra."""

from typing import Literal

import torch
from torch_geometric.data import Data
from torch_geometric.transforms import BaseTransform

from .._util.checks import ArrayLike
from .inputs import as_batch
from .layers import HKS


class AddHKS(BaseTransform):  # type: ignore[misc,unused-ignore]
    """Adds the heat kernel signature K_t(x, x) [N, T] of a mesh or cloud to its `Data`.

    Args:
        times: The times [T], or their number, as for `torchhk.nn.HKS`.
        relative: Whether the times are multiples of the shape's area, as for `torchhk.nn.HKS`.
        name: The attribute that stores the signature. With None, it is appended to `data.x`.
        method: "auto" or "laplacian", as for `Batch.hks`.

    Example:
        >>> from torchhk import shapes
        >>> points, faces = shapes.icosphere(1)
        >>> tuple(AddHKS(4, method="laplacian")(Data(pos=points, face=faces.T)).hks.shape)
        (42, 4)
    """

    def __init__(
        self,
        times: int | ArrayLike = 16,
        *,
        relative: bool | None = None,
        name: str | None = "hks",
        method: Literal["auto", "laplacian"] = "auto",
    ) -> None:
        self.layer = HKS(times, relative=relative, method=method).requires_grad_(False)
        self.name = name

    def forward(self, data: Data) -> Data:
        """Store the signature in `data`, and return `data`."""
        shapes = as_batch(data)
        signature = self.layer.to(shapes.device)(shapes)
        if self.name is not None:
            data[self.name] = signature
        elif data.x is None:
            data.x = signature
        else:
            data.x = torch.cat([data.x.view(len(signature), -1), signature], 1)
        return data

    def __repr__(self) -> str:
        """List every option. PyTorch Geometric compares this text to detect that a stored data set is stale."""
        times = [float(f"{time:.6g}") for time in self.layer.times.tolist()]
        return f"AddHKS({times}, relative={self.layer.relative}, name={self.name!r}, method={self.layer.method!r})"
