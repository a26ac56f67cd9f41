"""The reader for glTF 2 and GLB.

The primitives and their buffers are selected here, and trimesh decodes them. The scene graph is traversed here too, so
that transforms are applied in float64 and the vertices follow the order of the file's nodes.
"""

import io
import json
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
import scipy

from .parsing import import_optional, translate_decoder_errors
from .raw_shape import RawShape, concatenate_shapes

_JsonObject = dict[str, Any]

# The primitive modes of the glTF specification
_POINT_MODE = 0
_LINE_MODES = (1, 2, 3)  # segments, a loop and a strip

_DRACO_EXTENSION = "KHR_draco_mesh_compression"
_UNSUPPORTED_EXTENSIONS = {"EXT_meshopt_compression", "KHR_meshopt_compression", "EXT_mesh_gpu_instancing"}
_GLB_HEADER_BYTES = 12
_GLB_CHUNK_HEADER_BYTES = 8  # the length and the type, as uint32


def read_gltf(path: Path) -> RawShape:
    """Read the triangles and points of all mesh instances in the default scene."""
    with translate_decoder_errors("glTF"):
        json_chunk, binary_chunk = _split_chunks(path.read_bytes())
        document = json.loads(json_chunk)
        unsupported_feature = next(_find_unsupported_features(document), None)
    if unsupported_feature:
        raise ValueError(f"it uses an unsupported feature ({unsupported_feature}): export it as plain glTF 2")
    if _DRACO_EXTENSION in document.get("extensionsRequired", ()):
        import_optional("DracoPy", "draco", path)
    with translate_decoder_errors("glTF"):
        meshes = _decode_meshes(document, _resolve_buffers(document, binary_chunk, path))
        parts = [
            primitive.apply_transform(matrix)
            for mesh_index, matrix in _iterate_instances(document)
            for primitive in meshes[mesh_index]
        ]
    if not parts:
        raise ValueError("its default scene holds no triangles and no points, and lines are not read")
    return concatenate_shapes(parts)


def _split_chunks(content: bytes) -> tuple[bytes, bytes]:
    """Return the JSON document of a glTF or GLB file, and the binary chunk of the latter."""
    if not content.startswith(b"glTF"):
        return content, b""
    json_start = _GLB_HEADER_BYTES + _GLB_CHUNK_HEADER_BYTES
    json_end = json_start + int.from_bytes(content[_GLB_HEADER_BYTES:json_start][:4], "little")
    return content[json_start:json_end], content[json_end + _GLB_CHUNK_HEADER_BYTES :]


def _select_primitives(mesh: _JsonObject) -> list[_JsonObject]:
    """Return the triangle and point primitives of `mesh`. The specification says to skip one without positions."""
    return [
        primitive
        for primitive in mesh["primitives"]
        if "POSITION" in primitive["attributes"] and primitive.get("mode") not in _LINE_MODES
    ]


def _find_unsupported_features(document: _JsonObject) -> Iterator[str]:
    """Yield the features of `document` that trimesh would ignore, which would give a wrong shape."""
    if str(document["asset"].get("version", "2")).startswith("1"):
        yield "version 1"
    yield from sorted(_UNSUPPORTED_EXTENSIONS.intersection(document.get("extensionsUsed", ())))
    for mesh in document.get("meshes", ()):
        for primitive in _select_primitives(mesh):
            accessor_indices = [*map(primitive["attributes"].get, ("POSITION", "NORMAL")), primitive.get("indices")]
            if any(index is not None and "sparse" in document["accessors"][index] for index in accessor_indices):
                yield "a sparse accessor"


def _resolve_buffers(document: _JsonObject, binary_chunk: bytes, path: Path) -> dict[str, bytes]:
    """Return the content of each buffer that is not a data URI, by its URI. That of a GLB's `binary_chunk` is ""."""
    from trimesh.resolvers import FilePathResolver

    resolver = FilePathResolver(str(path))
    contents = {}
    for index, buffer in enumerate(document.get("buffers", ())):
        uri = buffer.get("uri", "")
        if not uri.startswith("data:"):
            contents[uri] = resolver.get(unquote(uri)) if uri else binary_chunk
            if len(contents[uri]) < buffer["byteLength"]:
                raise ValueError(f"buffer {index} has {len(contents[uri])} of its {buffer['byteLength']} bytes")
    return contents


def _decode_meshes(document: _JsonObject, buffer_contents: dict[str, bytes]) -> list[list[RawShape]]:
    """Return the triangle and point primitives of each mesh."""
    from trimesh.exchange.gltf import load_gltf

    meshes = [_select_primitives(mesh) for mesh in document.get("meshes", ())]
    requests = []
    for primitive in chain.from_iterable(meshes):
        extensions = {name: data for name, data in primitive.get("extensions", {}).items() if name == _DRACO_EXTENSION}
        requests.append(primitive | {"extensions": extensions})  # trimesh would log a warning for any other.
        if _has_point_normals(primitive):  # trimesh drops them, so they are decoded as the positions of a copy.
            normal_attributes = {"POSITION": primitive["attributes"]["NORMAL"]}
            requests.append(primitive | {"attributes": normal_attributes, "extensions": {}})
    geometry_document = {
        "buffers": [{"uri": buffer.get("uri", "")} for buffer in document.get("buffers", ())],
        "bufferViews": document.get("bufferViews", []),
        "accessors": document.get("accessors", []),
        "meshes": [{"primitives": requests}],
    }
    file = io.BytesIO(json.dumps(geometry_document).encode())
    decoded = iter(load_gltf(file, resolver=buffer_contents, skip_materials=True)["geometry"].values())

    def build_next_shape(primitive: _JsonObject) -> RawShape:
        arrays = next(decoded)
        is_stored = "bufferView" in document["accessors"][primitive["attributes"]["POSITION"]]
        if not is_stored and not arrays["vertices"].any():  # trimesh only logs a decoder's failure, and leaves zeros.
            extensions = ", ".join(primitive.get("extensions", ())) or "no extension"
            raise ValueError(f"the positions of a primitive with {extensions} could not be decoded")
        normals = next(decoded)["vertices"] if _has_point_normals(primitive) else arrays.get("vertex_normals")
        shape = RawShape(arrays["vertices"], normals=normals)
        return shape.append_faces(arrays["faces"]) if "faces" in arrays else shape

    return [[build_next_shape(primitive) for primitive in primitives] for primitives in meshes]


def _has_point_normals(primitive: _JsonObject) -> bool:
    return primitive.get("mode") == _POINT_MODE and "NORMAL" in primitive["attributes"]


def _iterate_instances(document: _JsonObject) -> Iterator[tuple[int, np.ndarray]]:
    """Yield the mesh index and world transform [4, 4] of each instance in the default scene, depth first.

    The specification says to ignore the transform of a skinned instance, which keeps its bind pose. If there is no
    scene, yield each mesh once with the identity.
    """
    if not document.get("scenes"):
        for mesh_index in range(len(document.get("meshes", ()))):
            yield mesh_index, np.eye(4)
        return
    scene = document["scenes"][document.get("scene", 0)]
    stack = [(root, np.eye(4)) for root in reversed(scene.get("nodes", []))]
    visited = set()
    while stack:
        node_index, parent_matrix = stack.pop()
        if node_index in visited:
            raise ValueError(f"node {node_index} has several parents")
        visited.add(node_index)
        node = document["nodes"][node_index]
        matrix = parent_matrix @ _build_local_transform(node)
        if "mesh" in node:
            yield node["mesh"], np.eye(4) if "skin" in node else matrix
        stack += [(child, matrix) for child in reversed(node.get("children", []))]


def _build_local_transform(node: _JsonObject) -> np.ndarray:
    """Return the map [4, 4] to the parent's frame: a column-major matrix, or scale, then rotation, then translation."""
    if "matrix" in node:
        return np.array(node["matrix"], dtype=np.float64).reshape(4, 4).T
    rotation = scipy.spatial.transform.Rotation.from_quat(node.get("rotation", [0, 0, 0, 1])).as_matrix()
    matrix = np.eye(4)
    matrix[:3, :3] = rotation * node.get("scale", 1)
    matrix[:3, 3] = node.get("translation", 0)
    return matrix
