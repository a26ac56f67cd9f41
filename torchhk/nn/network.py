"""DiffusionNet, after Sharp, Attaiki, Crane and Ovsjanikov (2022)."""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from numbers import Real
from typing import Any, Literal, Self, cast, get_args

import torch
from torch import Tensor, nn

from .._util.checks import ArrayLike, check_choice, check_count, get_result_dtype
from .._util.memory import check_parameter_memory
from .._util.storage import PathLike
from ..batch import Batch
from ..settings import LaplacianSettings, Settings
from . import functional
from .inputs import BatchLike, check_layer_values, convert_to_batch
from .layers import HeatDiffusion, ModuleWithOptions
from .reference_checkpoint import ReferenceBlock, parse_reference_state_dict

OutputLocation = Literal["vertices", "faces", "edges"]

# A checkpoint whose only option is `per_shape` has gradient features for shapes of this area, the unit sphere's.
ONE_OPTION_CHECKPOINT_AREA = 4 * math.pi
# The reference code takes the cotangent Laplacian of a mesh as it is given.
REFERENCE_MESH_OPTIONS = {"settings": Settings(laplacian=LaplacianSettings("cotangent")), "repair": False}


class GradientFeatures(nn.Module):
    """The features tanh(Re(conj(w) ⊙ A w)) of the gradients w of all channels at a point, read as complex numbers.

    A is a learned complex matrix, so it scales and rotates. On shapes that are not surfaces only its real part is used.
    No feature depends on the choice of tangent axes.
    """

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.real = nn.Linear(channels, channels, bias=False)
        self.imaginary = nn.Linear(channels, channels, bias=False)

    def forward(self, gradients: Tensor) -> Tensor:
        """Return the features [N, ..., C] of `gradients` [N, d, ..., C]."""
        real = self.real.weight
        imaginary = self.imaginary.weight
        if gradients.shape[1] != 2:
            zero_term = 0 * imaginary  # DistributedDataParallel requires a gradient for every parameter.
            return (gradients * nn.functional.linear(gradients, real + zero_term)).sum(1).tanh()

        # The complex product is one real product, of a 2C × 2C block matrix with the concatenated components.
        components = gradients.movedim(1, -2).flatten(-2)
        matrix = torch.cat([torch.cat([real, -imaginary], 1), torch.cat([imaginary, real], 1)])
        real_terms, imaginary_terms = (components * nn.functional.linear(components, matrix)).chunk(2, -1)
        return (real_terms + imaginary_terms).tanh()


class DiffusionBlock(nn.Module):
    """The residual block x + MLP(x, y, the `GradientFeatures` of ∇y), where y is the diffused x."""

    def __init__(self, width: int, eigenpairs: int | None, dropout: float) -> None:
        super().__init__()
        self.diffusion = HeatDiffusion(width, eigenpairs=eigenpairs)
        self.features = GradientFeatures(width)
        self.mlp = _build_mlp([3 * width, width, width, width], dropout)

    @torch.no_grad()
    def load_reference(self, block: ReferenceBlock, dropout: float) -> None:
        """Take the parameters of a `block` of the reference code. A matrix that it omits is fixed at zero."""
        self.diffusion.relative = False
        self.diffusion.log_times.copy_(block.times.log())
        for layer, weight in ((self.features.real, block.real), (self.features.imaginary, block.imaginary)):
            layer.load_state_dict({"weight": torch.zeros_like(layer.weight) if weight is None else weight})
            layer.requires_grad_(weight is not None)
        width = len(self.diffusion.log_times)
        hidden_widths = [len(state["bias"]) for state in block.mlp[:-1]]
        self.mlp = _build_mlp([3 * width, *hidden_widths, width], dropout).to(self.diffusion.log_times)
        for module, state in zip((module for module in self.mlp if isinstance(module, nn.Linear)), block.mlp):
            module.load_state_dict(state)

    def forward(self, values: Tensor, shapes: functional.Shapes, uses_reference_gradient: bool) -> Tensor:
        """Apply the block to `values` [N, ..., width]. `functional.compute_gradient` defines the two gradients."""
        # Half precision cannot resolve the differences between neighbours that the gradient takes.
        diffusion_dtype = torch.promote_types(values.dtype, torch.float32)
        diffused = self.diffusion.diffuse_packed(values.to(diffusion_dtype), shapes)
        features = self.features(
            functional.compute_gradient(shapes, diffused, uses_reference_gradient).to(values.dtype)
        )
        return values + self.mlp(torch.cat([values, diffused.to(values.dtype), features], -1))


def _build_mlp(widths: Sequence[int], dropout: float) -> nn.Sequential:
    """Return linear layers between successive `widths`, with a ReLU and dropout after all but the last."""
    layers: list[nn.Module] = []
    for input_width, output_width in pairwise(widths):
        layers += [nn.Linear(input_width, output_width), nn.ReLU(inplace=True), nn.Dropout(dropout)]
    return nn.Sequential(*layers[:-2])


def _check_dropout(dropout: object) -> None:
    """Raise unless `dropout` is in [0, 1). `nn.Dropout` would read True as 1, and zero every hidden unit."""
    if not (isinstance(dropout, Real) and 0 <= float(dropout) < 1):
        raise ValueError(
            f"dropout must be a probability of at least 0 and under 1, got {dropout!r}: "
            "pass dropout=0.5 for the rate that True selects in the reference code"
        )


class DiffusionNet(ModuleWithOptions):
    """A network on meshes and clouds that propagates features by learned diffusion (Sharp et al., 2022).

    Between a first and a last linear layer, each block updates the channels x by

        y_c = exp(t_c Δ) x_c,   w = ∇y,   x ← x + MLP(x, y, tanh(Re(conj(w) ⊙ A w)))

    with learned times t and a learned complex matrix A. The times are multiples of each shape's area, and gradients are
    those of the shape scaled to unit area. So the result does not depend on a shape's position, rotation or scale,
    unless the values do. The shapes of a call must have one dimension, and must not be graphs.

    Args:
        in_channels: The number of input channels.
        out_channels: The number of output channels.
        width: The number of channels within the blocks.
        blocks: The number of blocks.
        per_shape: Whether to average the result over each shape by area.
        outputs_at: "vertices" for a result at each point of a mesh or cloud. "faces" and "edges" average that over the
            corners of each row of `Batch.faces` or `Batch.edges`.
        eigenpairs: The number of eigenpairs at which diffusion is truncated, as in the paper. None does not truncate.
        dropout: The probability, in [0, 1), of zeroing a unit in each block's hidden layers. The paper has 0.5.

    Example:
        >>> from torchhk import Batch, shapes
        >>> batch = Batch([shapes.icosphere(2), shapes.cube(6)])
        >>> values = torch.cat([m.points for m in batch.shapes]).float()
        >>> tuple(DiffusionNet(3, 10, width=16, per_shape=True)(values, batch).shape)
        (2, 10)
    """

    _STORED_OPTIONS = (("per_shape", bool), ("_uses_reference_gradient", bool), ("_output_location_index", int))

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        width: int = 128,
        blocks: int = 4,
        *,
        per_shape: bool = False,
        outputs_at: OutputLocation = "vertices",
        eigenpairs: int | None = 128,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        _check_dropout(dropout)
        check_choice("outputs_at", outputs_at, *get_args(OutputLocation))
        if per_shape and outputs_at != "vertices":
            raise ValueError(f"per_shape=True gives one row for each shape, got outputs_at={outputs_at!r}: omit one")
        self.per_shape = bool(per_shape)
        self.outputs_at = outputs_at
        self._uses_reference_gradient = False
        in_channels = check_count("in_channels", in_channels)
        out_channels = check_count("out_channels", out_channels)
        width = check_count("width", width)
        block_count = check_count("blocks", blocks)
        parameter_count = width * (in_channels + out_channels) + 7 * block_count * width**2  # 5 in the MLP, 2 in A
        check_parameter_memory("the network", parameter_count, "lower width, blocks or the channels")
        self.first = nn.Linear(in_channels, width)
        self.blocks = nn.ModuleList(DiffusionBlock(width, eigenpairs, dropout) for _ in range(block_count))
        self.last = nn.Linear(width, out_channels)

    @classmethod
    def from_reference_state_dict(
        cls,
        state_dict: Mapping[str, Tensor],
        *,
        per_shape: bool = False,
        outputs_at: OutputLocation = "vertices",
        eigenpairs: int | None = 128,
        dropout: float = 0.0,
    ) -> Self:
        """Build the network of a checkpoint of the reference code, github.com/nmwsharp/diffusion-net.

        It takes that code's gradient on meshes, and its Laplacian for those given as arrays, also to `prepare`.
        A `Manifold` keeps its own Laplacian. As in that code, times and gradients are in the units of the points, so
        scale each shape as it was in training. `last_activation` is not applied.

        Args:
            state_dict: The checkpoint, whose shapes give all sizes. It may be that of a module which contains one such
                network, and the keys outside that network are then ignored.
            per_shape: True for the reference's `outputs_at="global_mean"`.
            outputs_at: The reference's other values of `outputs_at`.
            eigenpairs: The reference's `k_eig`.
            dropout: The probability of dropout in further training. The reference has 0.5.

        Returns:
            A network on the device and in the dtype of `state_dict`. Its own `state_dict` keeps these differences.

        Example:
            >>> checkpoint = torch.load("human_seg_xyz_4x128.pth", "cpu", weights_only=True)  # doctest: +SKIP
            >>> net = DiffusionNet.from_reference_state_dict(checkpoint, outputs_at="faces")  # doctest: +SKIP
        """
        first, blocks, last = parse_reference_state_dict(state_dict)
        width, in_channels = first["weight"].shape
        network = cls(
            in_channels,
            len(last["bias"]),
            width,
            len(blocks),
            per_shape=per_shape,
            outputs_at=outputs_at,
            eigenpairs=eigenpairs,
            dropout=dropout,
        ).to(first["weight"])
        network._uses_reference_gradient = True
        network.first.load_state_dict(first)
        network.last.load_state_dict(last)
        for block, reference_block in zip(network.blocks, blocks):
            cast(DiffusionBlock, block).load_reference(reference_block, dropout)
        return network

    @property
    def _mesh_options(self) -> Mapping[str, Any]:
        return REFERENCE_MESH_OPTIONS if self._uses_reference_gradient else {}

    @property
    def _output_location_index(self) -> int:
        return get_args(OutputLocation).index(self.outputs_at)

    @_output_location_index.setter
    def _output_location_index(self, index: int) -> None:
        self.outputs_at = get_args(OutputLocation)[index]

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        """Convert a checkpoint with one option to unit area. The features are quadratic in the gradients."""
        options = state_dict.get(f"{prefix}_extra_state")
        if options is not None and options.numel() == 1:
            self._uses_reference_gradient = False
            for key in state_dict:
                if key.startswith(f"{prefix}blocks.") and key.endswith((".real.weight", ".imaginary.weight")):
                    state_dict[key] = state_dict[key] / ONE_OPTION_CHECKPOINT_AREA
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def prepare(
        self,
        shapes: BatchLike,
        faces: ArrayLike | None = None,
        batch: ArrayLike | None = None,
        *,
        cache_directory: PathLike | None = None,
    ) -> Batch:
        """Compute the eigenpairs and tangent gradients ahead of the first call.

        Each `Manifold` keeps them, and `Manifold.save` stores them.

        Args:
            shapes: The shapes, in any form that `as_batch` accepts.
            faces: The faces, if `shapes` is an array of points.
            batch: The shape index [N] of each point, if `shapes` is points [N, D].
            cache_directory: A directory that keeps each prepared shape under a hash of its arrays and settings, for
                later calls. Any number of processes may share it.

        Returns:
            The batch to pass to the network.

        Example:
            >>> from torchhk import shapes
            >>> DiffusionNet(3, 10, width=16).prepare([shapes.icosphere(1), shapes.cube(4)]).sizes
            [42, 56]
        """
        shapes = convert_to_batch(shapes, faces, batch, self._mesh_options)
        diffusions = [module for module in self.modules() if isinstance(module, HeatDiffusion)]
        mode_count = max(layer.eigenpairs or functional.DEFLATED_MODE_COUNT for layer in diffusions)
        functional.prepare_shapes(shapes, mode_count, get_result_dtype(self.first.weight), cache_directory)
        return shapes

    def forward(
        self, values: ArrayLike, shapes: BatchLike, faces: ArrayLike | None = None, batch: ArrayLike | None = None
    ) -> Tensor:
        """Apply the network to values on their shapes.

        Args:
            values: [N, in_channels], or [B, N, in_channels] for B shapes of N points each or B signals on one shape.
            shapes: The shapes, in any form that `as_batch` accepts. Only a `Manifold` or a `Batch` keeps what has been
                prepared, and compiles with `fullgraph=True`.
            faces: The faces, if `shapes` is an array of points.
            batch: The shape index [N] of each point, if `shapes` is points [N, D].

        Returns:
            [N, out_channels] or [B, N, out_channels], like `values`, with a row for each face or edge if `outputs_at`
            says so. With `per_shape`, [B, out_channels].
        """
        values = check_layer_values(values)
        shapes = functional.convert_shapes(shapes, faces, batch, self._mesh_options)
        hidden = self.first(functional.pack_values(shapes, values, self.first.in_features).to(self.first.weight.dtype))
        for block in self.blocks:
            hidden = block(hidden, shapes, self._uses_reference_gradient)
        if self.per_shape:
            hidden = functional.compute_mean(shapes, hidden)
        result = functional.unpack_result(shapes, values, self.last(hidden), self.per_shape)
        if self.per_shape or self.outputs_at == "vertices":
            return result
        return functional.transfer_to_elements(shapes, result, self.outputs_at)
