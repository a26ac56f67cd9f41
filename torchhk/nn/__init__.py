"""`torch.nn` modules. Their `shapes` are a `Manifold`, a `Batch`, a list, or PyTorch Geometric's data."""

from ..batch import Batch
from .inputs import as_batch, collate
from .layers import HKS, KDE, BagOfFeatures, HeatDiffusion
from .network import DiffusionNet

__all__ = ["HKS", "KDE", "BagOfFeatures", "Batch", "DiffusionNet", "HeatDiffusion", "as_batch", "collate"]
