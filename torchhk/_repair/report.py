"""The report of a repair, as indices into the input points and faces."""

from dataclasses import dataclass, fields

import torch
from torch import Tensor

from .._geometry.samples import Samples
from .._util.tensors import find_nonzero, gather_rows

MAX_REPR_INDICES = 3  # per field
MOVE_TOLERANCE = 1e-9  # A node this close to its normalised point differs from it by round-off only.


@dataclass(frozen=True, eq=False)
class Repairs:
    """The input points, faces and normals that repair changed or left out, as given by `Manifold.repairs`.

    Each field is an ascending int64 tensor of indices into the input. The object is false if all fields are empty.

    Attributes:
        missing_points: Points with a non-finite coordinate. They get no mass.
        unused_points: Vertices of a mesh that belong to no retained face. They get no mass.
        outliers: Points of a cloud that lie off its manifold. They get no mass.
        welded_points: Points that were merged with others into one node, whose mass they share.
        moved_points: Points that were moved onto the manifold, because they were noisy or were quantised too coarsely
            for their spacing.
        dropped_faces: Faces that duplicate other faces, are collapsed, or use a missing point.
        split_faces: Faces that were split where the vertices of other faces lie on their edges (T-junctions).
        ignored_normals: Points of a cloud whose normals contradict the surrounding points.

    Example:
        >>> import torchhk
        >>> points = [[0.0, 0.0], [1.0, 0.0], [0.0, 1.0], [5.0, 5.0]]
        >>> torchhk.Manifold(points, [[0, 1, 2], [2, 1, 0]]).repairs
        Repairs(unused_points: 1 [3], dropped_faces: 1 [1])
    """

    missing_points: Tensor
    unused_points: Tensor
    outliers: Tensor
    welded_points: Tensor
    moved_points: Tensor
    dropped_faces: Tensor
    split_faces: Tensor
    ignored_normals: Tensor

    @classmethod
    def from_samples(
        cls, points: Tensor, samples: Samples, piece_counts: Tensor | None, ignored_normal_mask: Tensor | None
    ) -> "Repairs":
        """Compare the input `points` [N, D] with the repaired `samples`.

        `piece_counts` [F] is the number of faces that each input face has become, or None for a cloud.
        `ignored_normal_mask` [n] marks the nodes whose normals are not used, or is None.
        """
        is_missing = ~points.isfinite().all(1)
        fractions = samples.mass_fraction
        massless_points = find_nonzero((fractions == 0) & ~is_missing)
        nodes = gather_rows(samples.nodes.detach(), samples.index)
        normalised_points = samples.normalise(points.detach())
        is_unmoved = torch.isclose(nodes, normalised_points, rtol=MOVE_TOLERANCE, atol=MOVE_TOLERANCE).all(1)
        empty = massless_points[:0]
        ignored_normals = empty
        if ignored_normal_mask is not None:
            ignored_normals = find_nonzero(ignored_normal_mask[samples.index] & (fractions > 0))
        return cls(
            missing_points=find_nonzero(is_missing),
            unused_points=empty if piece_counts is None else massless_points,
            outliers=massless_points if piece_counts is None else empty,
            welded_points=find_nonzero((fractions > 0) & (fractions < 1)),
            moved_points=find_nonzero((fractions == 1) & ~is_unmoved),
            dropped_faces=empty if piece_counts is None else find_nonzero(piece_counts == 0),
            split_faces=empty if piece_counts is None else find_nonzero(piece_counts > 1),
            ignored_normals=ignored_normals,
        )

    def _get_nonempty_fields(self) -> dict[str, Tensor]:
        return {field.name: indices for field in fields(self) if len(indices := getattr(self, field.name))}

    def __bool__(self) -> bool:
        return bool(self._get_nonempty_fields())

    def __repr__(self) -> str:
        entries = []
        for name, indices in self._get_nonempty_fields().items():
            prefix = ", ".join(map(str, indices[:MAX_REPR_INDICES].tolist()))
            ellipsis = ", ..." if len(indices) > MAX_REPR_INDICES else ""
            entries.append(f"{name}: {len(indices):,} [{prefix}{ellipsis}]")
        return f"Repairs({', '.join(entries) if entries else 'none'})"
