"""The faces and edges of the meshes of a batch, as rows of indices into its points.

They are those of the given faces, before any repair, so that they match the user's labels.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from .._discretisation.inputs import ManifoldInputs
from .._geometry.segments import Segments
from .._util.tensors import find_unique_keys
from .disjoint_union import concatenate_indices

type ElementName = Literal["faces", "edges"]

CORNER_COUNTS = {"faces": 3, "edges": 2}


class MeshElements(NamedTuple):
    """The M faces or edges of B shapes, one shape after another. A shape that is no mesh has none."""

    corners: Tensor  # [M, 3] or [M, 2] indices into the concatenated points
    counts: Sequence[int]  # [B]


def list_mesh_elements(shapes: Sequence[ManifoldInputs], name: ElementName) -> MeshElements:
    """Return the faces of `shapes` in their given order, or their edges (i, j) with i < j in lexicographic order."""
    points = Segments.from_arrays([shape.points for shape in shapes])
    no_faces = points.starts.new_empty(0, 3)
    face_arrays = [no_faces if shape.faces is None else shape.faces for shape in shapes]
    faces = concatenate_indices(face_arrays, points)
    if name == "faces":
        return MeshElements(faces, [len(array) for array in face_arrays])

    point_count = sum(points.counts)
    heads = faces.roll(-1, 1)
    keys = faces.minimum(heads) * point_count + faces.maximum(heads)
    keys = find_unique_keys(keys[faces != heads])
    edges = torch.stack([keys // point_count, keys % point_count], 1)
    return MeshElements(edges, points.group_rows(edges[:, 0]).counts)
