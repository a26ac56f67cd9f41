"""Detects in-place edits of the user's tensors, and keeps a `RootDiscretisation` consistent with them."""

import torch
from torch import Tensor

from .._geometry.matrices import get_matrix_entries
from .._util.autograd_guards import is_transformed, limit_to_first_order
from .._util.checks import get_result_dtype
from .._util.torch_context import check_device
from .discretisation import RootDiscretisation
from .inputs import ManifoldInputs
from .storage import move_discretisation


class InputTracker:
    """Owns a discretisation that is built from a private copy of the inputs, and compares tracked tensors with it.

    Attributes:
        tracked: the tensors that require a gradient or were returned to the user, by input name.
    """

    def __init__(self, discretisation: RootDiscretisation, tracked: dict[str, Tensor]) -> None:
        self._discretisation = discretisation
        self.tracked = tracked

    @classmethod
    def from_inputs(cls, inputs: ManifoldInputs) -> "InputTracker":
        """Validate and copy `inputs`, and track those that require a gradient."""
        validated = inputs.validate()
        originals = validated.tensors | inputs.tensors  # the user's tensors, even where validation made a copy
        tracked = {name: originals[name] for name, tensor in validated.tensors.items() if tensor.requires_grad}
        return cls(RootDiscretisation(validated.copy_detached()), tracked)

    @property
    def snapshot(self) -> ManifoldInputs:
        """The inputs at the last comparison. They suffice for properties that no edit changes."""
        return self._discretisation.inputs

    @property
    def known_dim(self) -> int | None:
        """The intrinsic dimension, or None if it would have to be estimated."""
        return self._discretisation.known_dim

    def move_to(self, device: torch.device, dtype: torch.dtype) -> "InputTracker":
        """Return a tracker with the points or matrix on `device` and in `dtype`.

        Tensors that require a gradient stay tracked. What a layer has precomputed moves to the new device too, since
        the shapes of a data loader are moved at every step.
        """
        check_device(device)
        discretisation = self.discretisation
        inputs = discretisation.inputs
        tracked = {name: tensor for name, tensor in self.tracked.items() if tensor.requires_grad}
        has_layer_modes = discretisation.eigenpair_cache.layer_entry is not None
        if has_layer_modes and dtype == inputs.points.dtype == get_result_dtype(inputs.points):
            return InputTracker(move_discretisation(discretisation, device), tracked)
        name = "points" if inputs.matrix is None else "matrix"
        inputs = inputs.replace_fields({name: inputs.tensors[name].to(device, dtype)}).validate()
        return InputTracker(RootDiscretisation(inputs), tracked)

    def _get_current_tensors(self) -> dict[str, Tensor]:
        """Return the tracked tensors on the device and in the dtype of their private copies."""
        copies = self.snapshot.tensors
        return {name: tensor.to(copies[name].device, copies[name].dtype) for name, tensor in self.tracked.items()}

    def get_tracked_tensor(self, name: str) -> Tensor | None:
        """Return the input `name` as a tensor whose in-place edits change the manifold, or None if it is no tensor."""
        if name not in self.tracked and name in self.snapshot.tensors:
            self.tracked[name] = self.snapshot.tensors[name].clone()
        return self._get_current_tensors().get(name)

    @property
    def discretisation(self) -> RootDiscretisation:
        """The discretisation of the current values, without gradient."""
        if not self.tracked:
            return self._discretisation
        current = self._get_current_tensors()
        copies = self.snapshot.tensors
        changed_names = {name for name, tensor in current.items() if not _are_equal(tensor.detach(), copies[name])}
        if changed_names:
            inputs = self.snapshot.replace_fields(current).validate().copy_detached()
            self._discretisation = self._discretisation.with_inputs(inputs, changed_names)
        return self._discretisation

    @property
    def requires_grad_names(self) -> set[str]:
        """The names of the inputs in which results must be differentiable."""
        return {name for name, tensor in self.tracked.items() if tensor.requires_grad and torch.is_grad_enabled()}

    def get_differentiable_discretisation(self) -> RootDiscretisation:
        """Return `discretisation` attached to the autograd graph. It lasts for one call, and shares the operators.

        Geometry and eigenvectors are attached by their first-order changes, so a second derivative raises an error.
        """
        if is_transformed(self.tracked):
            raise RuntimeError("a tangent cannot be written into a manifold: make a new one from the dual tensor")
        discretisation = self.discretisation
        names = self.requires_grad_names
        if not names:
            return discretisation
        attached = {
            name: limit_to_first_order(tensor) for name, tensor in self._get_current_tensors().items() if name in names
        }
        return discretisation.with_inputs(discretisation.inputs.replace_fields(attached), names, same_values=True)


def _are_equal(tensor: Tensor, copy: Tensor) -> bool:
    """Return whether two dense or sparse tensors have equal entries. In dense ones, NaN equals NaN."""
    if tensor.layout == torch.strided:
        return torch.equal(tensor, copy) or bool(((tensor == copy) | (tensor.isnan() & copy.isnan())).all())
    return all(map(torch.equal, get_matrix_entries(tensor), get_matrix_entries(copy)))
