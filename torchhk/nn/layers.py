"""Layers with learnable times, bandwidths and words."""

from typing import Any, Literal, cast

import torch
from torch import Tensor, nn

from .._stochastic.kde import compute_bandwidth, kde
from .._util.checks import (
    ArrayLike,
    check_choice,
    check_count,
    check_points,
    check_positive,
    check_times,
    is_scalar_integer,
)
from .._util.memory import check_parameter_memory
from .._util.torch_context import check_device, use_full_precision
from ..signatures.descriptors import compute_soft_assignment
from . import functional
from .inputs import BatchLike, as_batch, check_layer_values, is_stacked

# The base-10 logarithms of the first and last initial time, as multiples of a shape's area.
HKS_LOG10_TIME_RANGE = (-2.4, -0.52)
DIFFUSION_LOG10_TIME_RANGE = (-3, -1)


def _make_log_parameter(name: str, value: ArrayLike) -> nn.Parameter:
    """Return the logarithm of the positive argument `name` as a parameter, which keeps it positive in training."""
    return nn.Parameter(check_times(value, name).detach().log().to(torch.get_default_dtype()))


def _exponentiate_in_float64(log_parameter: Tensor) -> Tensor:
    check_device(log_parameter.device)
    return log_parameter.double().exp()


class ModuleWithOptions(nn.Module):
    """A module whose `state_dict` also holds the options that change its output, as a vector of integers.

    A new option goes last. A checkpoint may hold only the first few options, or none, and the module keeps the others.
    """

    _STORED_OPTIONS: tuple[tuple[str, type], ...]  # the name and type (bool or int) of each attribute
    _IMPLIED_OPTIONS: tuple[int, ...] = ()  # the values of the first few, for a checkpoint that holds none

    def get_extra_state(self) -> Tensor:
        numbers = [option_type(getattr(self, name)) for name, option_type in self._STORED_OPTIONS]
        return torch.tensor(numbers, dtype=torch.long, device=next(self.parameters()).device)

    def set_extra_state(self, state: Tensor) -> None:
        for (name, option_type), number in zip(self._STORED_OPTIONS, state.flatten().tolist()):
            setattr(self, name, option_type(round(number)))  # An average of several checkpoints holds floats.

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        if any(prefix + name in state_dict for name, _ in self.named_parameters()):
            state_dict.setdefault(f"{prefix}_extra_state", torch.tensor(self._IMPLIED_OPTIONS, device="cpu"))
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


class _ModuleWithTimes(ModuleWithOptions):
    """A module with learnable times. If they are `relative`, they are multiples of each shape's `time_unit`."""

    def __init__(self, times: ArrayLike, relative: bool) -> None:
        super().__init__()
        self.log_times = _make_log_parameter("times", times)
        self.relative = relative

    @property
    def times(self) -> Tensor:
        """The current times. The parameter is their logarithm, `log_times`."""
        return self.log_times.exp()

    def extra_repr(self) -> str:
        return f"{len(self.log_times)} times, relative={self.relative}"


class HKS(_ModuleWithTimes):
    """The heat kernel signature K_t(x, x) = Σ_i exp(-λ_i t) φ_i(x)² at learnable times t.

    Args:
        times: The initial times [T], or their number. A number spreads them geometrically from 0.004 to 0.3.
        relative: Whether to describe each shape as if it were scaled to unit area, so that the layer ignores scale. By
            default this is true if `times` is a number of times.
        method: "auto" or "laplacian", as for `Batch.hks`.

    Example:
        >>> from torchhk import shapes
        >>> tuple(HKS(4, method="laplacian")([shapes.icosphere(1), shapes.cube(4)]).shape)
        (98, 4)
    """

    _STORED_OPTIONS = (("_uses_auto_method", bool), ("relative", bool))
    _IMPLIED_OPTIONS = (False,)  # A checkpoint of release 0.2 was trained with method="laplacian".

    def __init__(
        self,
        times: int | ArrayLike = 16,
        *,
        relative: bool | None = None,
        method: Literal["auto", "laplacian"] = "auto",
    ) -> None:
        check_choice("method", method, "auto", "laplacian")
        is_count = is_scalar_integer(times)
        if is_count:
            count = check_count("times", int(cast(int, times)))
            check_parameter_memory("the layer", count, "lower the number of times")
            times = torch.logspace(*HKS_LOG10_TIME_RANGE, count)
        super().__init__(times, is_count if relative is None else relative)
        self.method = method

    @property
    def _uses_auto_method(self) -> bool:
        return self.method == "auto"

    @_uses_auto_method.setter
    def _uses_auto_method(self, value: bool) -> None:
        self.method = "auto" if value else "laplacian"

    @use_full_precision
    def forward(self, shapes: BatchLike, faces: ArrayLike | None = None, batch: ArrayLike | None = None) -> Tensor:
        """Compute the signature of every point.

        Args:
            shapes: The shapes, in any form that `as_batch` accepts.
            faces: The faces, if `shapes` is an array of points.
            batch: The shape index [N] of each point, if `shapes` is points [N, D].

        Returns:
            The signatures [N, T], or [B, N, T] if `shapes` is points [B, N, D].
        """
        shape_batch = as_batch(shapes, faces, batch)
        times = _exponentiate_in_float64(self.log_times)
        if self.relative:
            signature = shape_batch.hks(times * shape_batch.time_units[:, None], method=self.method)
            signature = signature * shape_batch.volumes[shape_batch.index, None]
        else:
            signature = shape_batch.hks(times, method=self.method)
        return signature.unflatten(0, (len(shape_batch), -1)) if is_stacked(shapes) else signature


class HeatDiffusion(_ModuleWithTimes):
    """Diffuses each channel for its own learnable time: u_c becomes exp(t_c Δ) u_c.

    Each channel is within 1e-3 of its exact result in float32, and within 1e-6 in float64. With `eigenpairs`, the
    result is the truncated Φ exp(-t_c Λ) Φᵀ M u_c instead, for the eigenpairs (Λ, Φ) and the mass matrix M.

    Args:
        channels: The number of channels C.
        times: The initial times: one number, or [C]. By default they are spread geometrically from 0.001 to 0.1.
        relative: Whether the times are multiples of each shape's area. By default this is true if `times` is None.
        eigenpairs: The number of eigenpairs to truncate to, including the constant. None does not truncate.

    Example:
        >>> from torchhk import Manifold, shapes
        >>> m = Manifold(*shapes.icosphere(1))
        >>> tuple(HeatDiffusion(3)(m.points, m).shape)
        (42, 3)
    """

    _STORED_OPTIONS = (("relative", bool), ("_eigenpairs_or_zero", int))

    def __init__(
        self,
        channels: int,
        times: ArrayLike | None = None,
        *,
        relative: bool | None = None,
        eigenpairs: int | None = None,
    ) -> None:
        check_parameter_memory("the layer", check_count("channels", channels), "lower channels")
        initial_times = torch.logspace(*DIFFUSION_LOG10_TIME_RANGE, channels) if times is None else check_times(times)
        if len(initial_times) not in (1, channels):
            raise ValueError(
                f"times must be one number or one for each of {channels} channels, got {len(initial_times)}"
            )
        super().__init__(initial_times.expand(channels), times is None if relative is None else relative)
        self.eigenpairs = None if eigenpairs is None else check_count("eigenpairs", eigenpairs)

    @property
    def _eigenpairs_or_zero(self) -> int:
        return self.eigenpairs or 0

    @_eigenpairs_or_zero.setter
    def _eigenpairs_or_zero(self, value: int) -> None:
        self.eigenpairs = value or None

    def forward(
        self, values: ArrayLike, shapes: BatchLike, faces: ArrayLike | None = None, batch: ArrayLike | None = None
    ) -> Tensor:
        """Diffuse the values on their shapes.

        Args:
            values: [N, C], or [B, N, C] for B shapes of N points each or for B signals on one shape.
            shapes: The shapes, in any form that `as_batch` accepts.
            faces: The faces, if `shapes` is an array of points.
            batch: The shape index [N] of each point, if `shapes` is points [N, D].

        Returns:
            The diffused values, with the axes of `values`.
        """
        values = check_layer_values(values)
        shapes = functional.convert_shapes(shapes, faces, batch)
        packed = functional.pack_values(shapes, values, len(self.log_times))
        return functional.unpack_result(shapes, values, self.diffuse_packed(packed, shapes))

    def diffuse_packed(self, values: Tensor, shapes: functional.Shapes) -> Tensor:
        """Diffuse `values` [N, ..., C] that have the layout of `functional.pack_values`, without validating them."""
        times = _exponentiate_in_float64(self.log_times)
        return functional.diffuse_channels(shapes, values, times, self.relative, self.eigenpairs)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, eigenpairs={self.eigenpairs}"


class KDE(ModuleWithOptions):
    """A Gaussian kernel density estimate from W samples X_j of a d-manifold, with a learnable bandwidth factor η:

        K(y) = 1 / (W δ^d π^(d/2)) · Σ_j exp(-|X_j - y|² / δ²),   δ = η · W^(-1/(4+d))

    This is `torchhk.kde`, the published estimator (eq. 4 of the paper).

    Args:
        dim: The dimension d of the manifold.
        eta: The initial factor η.

    Example:
        >>> round(KDE(2)(torch.zeros(1, 2), torch.zeros(1, 2)).item() * torch.pi, 5)
        1.0
    """

    _STORED_OPTIONS = (("dim", int),)

    def __init__(self, dim: int, eta: float = 1.0) -> None:
        super().__init__()
        self.dim = check_count("dim", dim)
        self.log_eta = _make_log_parameter("eta", eta)

    @property
    def eta(self) -> Tensor:
        """The current factor η. The parameter is its logarithm, `log_eta`."""
        return self.log_eta.exp()[0]

    @use_full_precision
    def forward(self, samples: Tensor, queries: Tensor) -> Tensor:
        """Estimate the density of the samples at the queries.

        Args:
            samples: The positions X as [W, D].
            queries: The positions y as [Q, D].

        Returns:
            The densities [Q] with respect to d-volume.
        """
        bandwidth = compute_bandwidth(_exponentiate_in_float64(self.log_eta), max(1, len(samples)), self.dim)
        return kde(samples, queries, bandwidth, self.dim)

    def extra_repr(self) -> str:
        return f"dim={self.dim}"


class BagOfFeatures(nn.Module):
    """Pools descriptors p into a histogram f over learnable words w_j, with a learnable Gaussian width σ:

        θ_j(x) ∝ exp(-|p(x) - w_j|² / 2σ²),   Σ_j θ_j(x) = 1,   f_j = ∫ θ_j(x) dx / ∫ dx

    These are eqs. 8 and 9 of the paper.

    Args:
        vocabulary: The initial words [words, C], such as the `vocabulary_` of a fitted `torchhk.BagOfFeatures`.
        sigma: The initial width σ.

    Example:
        >>> from torchhk import Manifold, shapes
        >>> m = Manifold(*shapes.icosphere(1))
        >>> BagOfFeatures([[0, 0, 1.0], [0, 0, -1.0]])(m.points, m).round(decimals=3).tolist()
        [[0.5, 0.5]]
    """

    def __init__(self, vocabulary: ArrayLike, sigma: float = 1.0) -> None:
        super().__init__()
        check_positive("sigma", sigma)
        words = check_points(vocabulary, "vocabulary").detach()
        self.words = nn.Parameter(words.to(torch.get_default_dtype(), copy=True))
        self.log_sigma = _make_log_parameter("sigma", sigma)

    @use_full_precision
    def forward(
        self, descriptors: ArrayLike, shapes: BatchLike, faces: ArrayLike | None = None, batch: ArrayLike | None = None
    ) -> Tensor:
        """Compute the histogram of each shape.

        Args:
            descriptors: [N, C], or [B, N, C] for B shapes of N points each or for B signals on one shape.
            shapes: The shapes, in any form that `as_batch` accepts.
            faces: The faces, if `shapes` is an array of points.
            batch: The shape index [N] of each point, if `shapes` is points [N, D].

        Returns:
            The histograms [B, words]. Each row sums to 1.
        """
        descriptors = check_layer_values(descriptors, "descriptors")
        shapes = as_batch(shapes, faces, batch)
        packed = functional.pack_values(shapes, descriptors, self.words.shape[1], "descriptors").to(shapes.dtype)
        words = self.words.to(shapes.dtype)
        sigma = self.log_sigma.to(shapes.dtype).exp()
        weights = compute_soft_assignment(packed.flatten(0, -2), words, sigma).unflatten(0, packed.shape[:-1])
        return functional.unpack_result(shapes, descriptors, functional.compute_mean(shapes, weights), per_shape=True)
