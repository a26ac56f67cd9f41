"""The implementation of each command.

A command validates its output paths before it computes anything. matplotlib and scikit-learn are slow to import, so
they are imported only by the functions that use them.
"""

import sys
import time
from argparse import Namespace
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import io, plot, shapes, signatures
from .._discretisation.storage import is_stored_manifold, read_settings
from .._heat.request import Estimate, MethodName
from .._util.checks import check_count, check_indices, check_times, convert_to_tensor
from .._util.progress import report_progress, track_progress
from .._util.storage import check_writable, save_arrays, write_atomically
from .._util.tensors import to_numpy
from ..io.features import Features, read_features, reject_dominant_feature, reject_identifiers
from ..io.reading import get_suffix
from ..manifold import Manifold
from ..settings import Settings
from .arguments import build_settings, parse_column, parse_columns

_IMAGE_SUFFIXES = (".png", ".pdf", ".svg", ".jpg", ".jpeg")
_RESULT_FORMAT_VERSION = 1  # of the NPZ files that `kernel`, `hks`, `embed` and `match` write
_MAX_EMBEDDING_PANELS = 3  # Each panel shows two coordinates.
_DEMO_POINT_COUNT = 4000  # small enough for the demo to take seconds


def print_diagnostic(message: str) -> None:
    """Print `message` to stderr as one line."""
    print("torchhk:", *message.split(), file=sys.stderr)


def _check_output_path(path: Path | None, suffixes: tuple[str, ...], *input_paths: Path) -> None:
    """Raise unless `path` is None, or is writable, has one of `suffixes` and is none of `input_paths`."""
    if path is None:
        return
    if path.suffix.lower() not in suffixes:
        raise ValueError(f"cannot write {path}: its name must end in {' or '.join(suffixes)}")
    check_writable(path)
    if path.exists() and any(input_path.exists() and path.samefile(input_path) for input_path in input_paths):
        raise ValueError(f"cannot write {path}: it is also an input")


def _load_manifold(path: Path, arguments: Namespace, **options: Any) -> Manifold:
    """Load `path` with the reader options in `arguments` and further `options` of `io.load`."""
    columns = parse_columns(arguments.columns)
    manifold = io.load(path, columns=columns, dim=arguments.dim, repair=arguments.repair, **options)
    return manifold.to(arguments.device)


# `kernel` and `hks`


def run_kernel(arguments: Namespace) -> None:
    """Write the heat kernel [T, S, N] from the sources to all points, or summarise it if there is no output path."""
    manifold, times = _prepare_heat_command(arguments, (".npz",))
    sources = arguments.sources
    result = manifold.heat_kernel(sources, times, **_get_method_options(arguments))
    arrays = _get_result_arrays("kernel", result)
    description = f"kernel of {len(times)} times x {len(sources)} sources x {len(manifold)} points"
    if arguments.output is None:
        _print_row_summaries(arrays["kernel"], manifold.mass, times, sources)
        print(f"to save this {description}, pass -o FILE.npz")
    else:
        metadata = {"times": times, "sources": sources, "mass": manifold.mass}
        save_arrays(arguments.output, "torchhk kernel", _RESULT_FORMAT_VERSION, arrays | metadata)
        print(f"wrote {arguments.output}: {description}")
    _print_simulated_fraction(result)
    if arguments.plot:
        figure = plot.kernel_figure(manifold, arrays["kernel"], sources, times.tolist(), arguments.up)
        plot.save(figure, arguments.plot)


def _print_row_summaries(kernel: Tensor, mass: Tensor, times: Tensor, sources: list[int]) -> None:
    """Print the value at the source and the integral of each row of the [T, S, N] `kernel`."""
    print(f"{'time':>12} {'source':>9} {'at source':>12} {'total heat':>11}")
    for diffusion_time, rows in zip(times.tolist(), kernel):
        for source, row in zip(sources, rows):
            print(f"{diffusion_time:12.6g} {source:9} {row[source]:12.6g} {row @ mass:11.4f}")


def run_hks(arguments: Namespace) -> None:
    """Write the heat kernel signatures [N, T], as arrays or as the vertex properties of a coloured PLY file."""
    manifold, times = _prepare_heat_command(arguments, (".npz", ".ply"))
    writes_ply = arguments.output.suffix.lower() == ".ply"
    if writes_ply and manifold.points.shape[1] != 3:
        raise ValueError(
            f"a PLY file holds three coordinates, but the points have {manifold.points.shape[1]}: write an .npz file"
        )
    result = manifold.hks(times, **_get_method_options(arguments))
    arrays = _get_result_arrays("hks", result)
    middle_index = len(times) // 2
    middle_signature = arrays["hks"][:, middle_index]
    if writes_ply:
        fields = {f"{name}_{index}": column for name, array in arrays.items() for index, column in enumerate(array.T)}
        colours = plot.colours(middle_signature, log=True)
        io.write_ply(arguments.output, manifold.points, manifold.faces, colours=colours, fields=fields)
    else:
        metadata = {"times": times, "mass": manifold.mass}
        save_arrays(arguments.output, "torchhk signatures", _RESULT_FORMAT_VERSION, arrays | metadata)
    formatted_times = " ".join(f"{t:.6g}" for t in times.tolist())
    print(f"wrote {arguments.output}: signatures of {len(manifold)} points at times {formatted_times}")
    _print_simulated_fraction(result)
    if arguments.plot:
        from matplotlib.figure import Figure

        figure = Figure(layout="constrained")
        ax = figure.add_subplot(projection="3d")
        plot.field(manifold, middle_signature, ax=ax, title=f"t = {times[middle_index]:.3g}", up=arguments.up)
        plot.save(figure, arguments.plot)


def _prepare_heat_command(arguments: Namespace, output_suffixes: tuple[str, ...]) -> tuple[Manifold, Tensor]:
    """Validate the output paths and the times, then return the manifold and the times [T] in its units."""
    _check_output_path(arguments.output, output_suffixes, arguments.shape)
    _check_output_path(arguments.plot, _IMAGE_SUFFIXES)
    times = None if arguments.times is None else check_times(arguments.times)
    defaults = read_settings(arguments.shape) if is_stored_manifold(arguments.shape) else Settings()
    settings = build_settings(arguments, defaults)
    manifold = _load_manifold(arguments.shape, arguments, boundary=arguments.boundary, settings=settings)
    if times is None:
        times = manifold.automatic_times(method=arguments.method)
    elif arguments.relative:
        times = times * float(manifold.time_unit)
    return manifold, times


def _get_method_options(arguments: Namespace) -> dict[str, Any]:
    """Return the keyword arguments that `Manifold.heat_kernel` and `Manifold.hks` share."""
    return {name: getattr(arguments, name) for name in ("method", "walkers", "seed", "stderr")}


def _get_result_arrays(name: str, result: Tensor | Estimate) -> dict[str, Tensor]:
    """Return the arrays to store: the values under `name`, and the standard error of an `Estimate`."""
    if isinstance(result, Tensor):
        return {name: result}
    return {name: result.value, "stderr": result.stderr}


def _print_simulated_fraction(result: Tensor | Estimate) -> None:
    if not isinstance(result, Tensor):
        print(f"random walks simulated {result.walked.min():.0%} to {result.walked.max():.0%} of each time")


# `embed`


def run_embed(arguments: Namespace) -> None:
    """Write the diffusion coordinates of a data set, and the pseudotime if `--root` is given."""
    from ..embedding import DiffusionMap

    _check_output_path(arguments.output, (".csv", ".npy", ".npz"), arguments.data)
    _check_output_path(arguments.plot, _IMAGE_SUFFIXES)
    component_count = check_count("components", arguments.components)
    neighbour_count = check_count("neighbours", arguments.neighbours, 2)
    label_column = None if arguments.labels is None else parse_column(arguments.labels)
    columns = parse_columns(arguments.columns)
    features = read_features(arguments.data, columns, label_column, arguments.exclude, arguments.keep)
    if arguments.metric != "precomputed":
        _check_features(features, arguments)
    elif arguments.standardise:
        raise ValueError("--standardise would change the distances of --metric precomputed: omit it")
    matrix = features.matrix
    point_count, feature_count = matrix.shape
    if arguments.root is not None:
        check_indices("root", [arguments.root], point_count)
    if arguments.standardise:
        matrix = _standardise_features(matrix)

    # Images of bytes are passed unconverted, which takes less memory.
    points = torch.from_numpy(matrix) if matrix.dtype == np.uint8 else convert_to_tensor("data", matrix)
    diffusion_map = DiffusionMap(
        component_count, n_neighbors=neighbour_count, metric=arguments.metric, alpha=arguments.alpha
    ).fit(points.to(arguments.device))
    pseudotime = None if arguments.root is None else torch.as_tensor(diffusion_map.pseudotime(arguments.root))
    _write_embedding(arguments.output, diffusion_map.embedding_, diffusion_map.eigenvalues_, pseudotime)
    print(
        f"wrote {arguments.output}: {component_count} coordinates of {point_count} points "
        f"with {feature_count} features, of dimension about {diffusion_map.dim_}"
    )
    if features.excluded_names:
        print("excluded from the features:", ", ".join(features.excluded_names))
    if arguments.plot:
        colours = pseudotime if label_column is None and pseudotime is not None else features.labels
        _plot_embedding(arguments.plot, diffusion_map.embedding_, colours)


def _check_features(features: Features, arguments: Namespace) -> None:
    """Raise `ValueError` if one column that `arguments` do not name would take over the embedding."""
    reject_identifiers(features)
    if not arguments.standardise:
        reject_dominant_feature(features)


def _standardise_features(matrix: np.ndarray) -> np.ndarray:
    """Return `matrix` [N, D] with zero mean in every column, and unit variance in those that are not constant."""
    # The range of a constant column is exactly 0, unlike its standard deviation. `ptp` does not accept booleans.
    is_varying = np.ptp(matrix * 1.0, axis=0) > 0
    return (matrix - matrix.mean(0)) / np.where(is_varying, matrix.std(0), 1)


def _write_embedding(path: Path, coordinates: Tensor, eigenvalues: Tensor, pseudotime: Tensor | None) -> None:
    """Write an NPZ, NPY or CSV file. In the last two, `pseudotime` [N] is the column after `coordinates` [N, k]."""
    suffix = path.suffix.lower()
    if suffix == ".npz":
        arrays = {"embedding": coordinates, "eigenvalues": eigenvalues}
        if pseudotime is not None:
            arrays["pseudotime"] = pseudotime
        save_arrays(path, "torchhk embedding", _RESULT_FORMAT_VERSION, arrays)
        return
    names = [f"dc{index + 1}" for index in range(coordinates.shape[1])]
    table = coordinates
    if pseudotime is not None:
        names.append("pseudotime")
        table = torch.column_stack([coordinates, pseudotime])
    with write_atomically(path) as file:
        if suffix == ".npy":
            np.save(file, to_numpy(table))
        else:
            np.savetxt(file, to_numpy(table), fmt="%.8g", delimiter=",", header=",".join(names), comments="")


def _plot_embedding(path: Path, coordinates: Tensor, colours: Tensor | list[str] | None) -> None:
    """Plot the first `coordinates` [N, k] in pairs. An unpaired coordinate is plotted only if it is the only one."""
    from matplotlib.figure import Figure

    panel_count = min(max(coordinates.shape[1] // 2, 1), _MAX_EMBEDDING_PANELS)
    figure = Figure((4 * panel_count + 1, 4), layout="constrained")
    for index, ax in enumerate(figure.subplots(1, panel_count, squeeze=False)[0]):
        pair = coordinates[:, 2 * index : 2 * index + 2]
        plot.embedding(pair, colours, ax=ax, first=2 * index + 1, legend=index == panel_count - 1)
    plot.save(figure, path)


# `match`


def run_match(arguments: Namespace) -> None:
    """Draw the dense map from one shape to another, and write it if there is an output path."""
    paths = arguments.shape, arguments.other
    _check_output_path(arguments.output, (".npz", ".txt"), *paths)
    _check_output_path(arguments.plot, _IMAGE_SUFFIXES)
    manifold, other = (_load_manifold(path, arguments) for path in paths)
    result = signatures.find_correspondence(manifold, other, arguments.landmarks)
    print(f"mapped {len(manifold)} points with score {result.score:.2f} (a copy has 1, an unrelated shape under 0.3)")
    if arguments.output is not None:
        _write_correspondence(arguments.output, result)
        print(f"wrote {arguments.output}")
    plot.save(plot.correspondence_figure(manifold, other, result, arguments.up), arguments.plot)
    print(f"wrote {arguments.plot}")


def _write_correspondence(path: Path, result: signatures.Correspondence) -> None:
    """Write an NPZ file of all parts of `result`, or a text file of its targets."""
    if path.suffix.lower() == ".npz":
        arrays = {"targets": result.targets, "functional_map": result.functional_map, "score": result.score}
        save_arrays(path, "torchhk correspondence", _RESULT_FORMAT_VERSION, arrays)
        return
    with write_atomically(path) as file:
        np.savetxt(file, to_numpy(result.targets), fmt="%d")


# `index` and `query`


def run_index(arguments: Namespace) -> None:
    """Write a retrieval index of shape files. A file that cannot be used is reported and skipped."""
    _check_output_path(arguments.output, (".npz",))
    word_count = check_count("words", arguments.words, 2)
    files = _find_shape_files(arguments.paths, arguments.output)
    bag = signatures.BagOfFeatures.report(word_count) if arguments.report else signatures.BagOfFeatures(word_count)
    descriptors = {}
    with track_progress("describing shapes", None):
        for file in files:
            try:
                descriptors[file] = bag.describe(_load_manifold(file, arguments))
            except (ValueError, OSError, MemoryError, ImportError, RuntimeError) as error:
                print_diagnostic(f"skipped {file}: {error}")
            report_progress(1 / len(files))
    if not descriptors:
        raise ValueError(f"found no readable shape in {', '.join(map(str, arguments.paths))}")
    labels = [file.absolute().parent.name for file in descriptors]
    shape_index = signatures.ShapeIndex.build(descriptors.values(), names=list(descriptors), labels=labels, bag=bag)
    shape_index.save(arguments.output)
    print(f"wrote {arguments.output}: {len(descriptors)} of {len(files)} shapes, with {len(set(labels))} labels")


def _find_shape_files(paths: list[Path], output_path: Path) -> list[Path]:
    """Return the distinct files among `paths` and in their directories, without an earlier index at `output_path`."""
    files: list[Path] = []
    for path in paths:
        if not path.exists():
            raise FileNotFoundError(f"there is no file or directory {path}")
        files += _search_directory(path) if path.is_dir() else [path]
    files_by_target = {file.resolve(): file for file in files}
    if files_by_target.pop(output_path.resolve(), None) is not None:
        try:
            signatures.ShapeIndex.load(output_path)
        except ValueError as error:
            raise ValueError(f"cannot write {output_path}: it is also an input") from error
    return list(files_by_target.values())


def _search_directory(directory: Path) -> list[Path]:
    """Return the sorted files of supported formats below `directory`, skipping hidden files and directories."""
    files = []
    for path in directory.rglob("*"):
        is_hidden = any(part.startswith(".") for part in path.relative_to(directory).parts)
        if get_suffix(path) in io.SUFFIXES and not path.is_dir() and not is_hidden:
            files.append(path)
    return sorted(files)


def run_query(arguments: Namespace) -> None:
    """Print the indexed shapes that are nearest to a shape, and their most common label."""
    shape_index = signatures.ShapeIndex.load(arguments.index)
    hits = shape_index.query(_load_manifold(arguments.shape, arguments), arguments.k)
    for rank, hit in enumerate(hits, 1):
        label = "" if hit.label is None else f"  [{hit.label}]"
        print(f"{rank:3}  {hit.distance:.4f}  {hit.name}{label}")
    if len(set(shape_index.labels or ())) > 1:
        most_common_label, _ = Counter(hit.label for hit in hits).most_common(1)[0]
        print("most common label:", most_common_label)


# `demo`


def run_demo(arguments: Namespace) -> None:
    """Compare both methods with the exact kernel of the unit sphere: print their L1 errors and plot all three."""
    from matplotlib.figure import Figure

    _check_output_path(arguments.output, _IMAGE_SUFFIXES)
    times = [0.05, 0.3]
    points = shapes.sphere(_DEMO_POINT_COUNT).to(arguments.device)
    manifold = Manifold(points)
    exact_kernel = shapes.sphere_kernel(points[0], points, times)
    print(f"The heat kernel of {len(manifold)} random points on the unit sphere, compared with the exact kernel:")
    figure = Figure((11, 3.4), layout="constrained")
    exact_ax, *method_axes = figure.subplots(1, 3, subplot_kw={"projection": "3d"})
    plot.field(manifold, exact_kernel[0, 0], ax=exact_ax, title=f"exact, t = {times[0]}", towards=0)
    methods: tuple[MethodName, ...] = ("walk", "laplacian")
    for ax, method in zip(method_axes, methods):
        start_time = time.perf_counter()
        kernel = manifold.heat_kernel([0], times, method=method, seed=0)
        l1_errors = ((kernel - exact_kernel).abs() @ manifold.mass)[:, 0]
        summary = ", ".join(f"{error:.3f} at t = {t}" for t, error in zip(times, l1_errors))
        print(f"  {method:<9}  L1 error {summary}  ({time.perf_counter() - start_time:.2f} s)")
        plot.field(manifold, kernel[0, 0], ax=ax, title=method, towards=0)
    plot.save(figure, arguments.output)
    print(f"wrote {arguments.output}")


COMMANDS: dict[str, Callable[[Namespace], None]] = {
    "demo": run_demo,
    "kernel": run_kernel,
    "hks": run_hks,
    "embed": run_embed,
    "match": run_match,
    "index": run_index,
    "query": run_query,
}
