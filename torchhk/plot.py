"""Plots of shapes, kernels, signatures and embeddings.

A function with the parameter `ax` draws on those matplotlib axes, or on a new pyplot figure, and returns the axes.
Matplotlib and Plotly are imported on first use, to keep `import torchhk` fast.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from ._linalg.dense_eigh import eigh
from ._stochastic.kde import Calibration
from ._util.checks import ArrayLike, check_choice, check_rows, check_times, convert_to_tensor
from ._util.storage import PathLike, write_atomically
from ._util.tensors import to_numpy
from .batch import ShapeLike, as_manifold
from .manifold import Manifold
from .signatures import Correspondence, evaluation

if TYPE_CHECKING:
    import plotly.graph_objects
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes
    from matplotlib.cm import ScalarMappable
    from matplotlib.colors import Normalize
    from matplotlib.figure import Figure, SubFigure
    from mpl_toolkits.mplot3d import Axes3D

COLOUR_MAP = "viridis"
NO_VALUE_GREY = 0.8  # the grey level of a point without a finite value
LOG_SCALE_RANGE = 1e-4  # a logarithmic colour scale ends at this fraction of the maximum
AXIS_NAMES = "x", "y", "z"
DEFAULT_UP_AXIS = "y"  # the vertical axis of most models, and of plane figures
MAX_DRAWN_FACES = 90_000  # a larger mesh is drawn as points, since matplotlib sorts and draws each face separately
MAX_DRAWN_POINTS = 150_000  # a larger cloud is subsampled
PCA_SAMPLE_COUNT = 5000  # enough points to find three principal axes for a plot
MIN_EXTENT_RATIO = 0.02  # of a box's shortest side to its longest: a flat shape also needs a positive depth
STRIPE_COUNT = 14  # over the length of a shape, so that a stripe is about as wide as a limb
STRIPE_CONTRAST = 0.3  # the fraction of the brightness that a stripe removes
MAX_PANELS_PER_SIDE = 4  # keeps the panels of `kernel_figure` legible


# Arguments, colours and axes


def _to_float_array(name: str, value: ArrayLike) -> np.ndarray:
    return to_numpy(convert_to_tensor(name, value).double())


def _check_point_values(m: Manifold, values: ArrayLike) -> np.ndarray:
    """Return [N] or [N, 1] `values` as an [N] array, for the N points of `m`."""
    values = _to_float_array("values", values)
    if values.shape not in ((len(m),), (len(m), 1)):
        raise ValueError(f"values must have shape [{len(m)}], got {list(values.shape)}")
    return values.ravel()


def _ensure_axes(ax: Axes | None, projection: str | None = None) -> Axes:
    """Return `ax`, or the axes of a new pyplot figure if it is None."""
    if ax is not None:
        return ax
    import matplotlib.pyplot as plt

    return plt.figure(layout="constrained").add_subplot(projection=projection)


def _add_legend(ax: Axes, handles: Sequence[Artist], labels: Sequence[str] | None, **options: Any) -> None:
    """Add a legend unless `labels` is None. The labels are literal text: `$` does not start a formula."""
    if labels is not None:
        for text in ax.legend(handles, labels, **options).get_texts():
            text.set_parse_math(False)


def _make_colour_norm(values: np.ndarray, log: bool) -> Normalize:
    """Return the map from the range of the finite `values` to [0, 1]. If `log`, only positive values count."""
    from matplotlib.colors import LogNorm, Normalize

    valid_values = values[np.isfinite(values)]
    if log:
        valid_values = valid_values[valid_values > 0]
    if len(valid_values) == 0:
        return Normalize(0, 1)
    minimum, maximum = valid_values.min(), valid_values.max()
    if log:
        return LogNorm(max(minimum, LOG_SCALE_RANGE * maximum), maximum, clip=True)
    return Normalize(minimum, maximum)


def _map_to_rgb(values: np.ndarray, colour_scale: ScalarMappable) -> np.ndarray:
    """Return the [n, 3] colours in [0, 1] of [n] `values`. A non-finite value is grey."""
    rgb = colour_scale.to_rgba(np.nan_to_num(values, posinf=0))[:, :3]
    return np.where(np.isfinite(values)[:, None], rgb, NO_VALUE_GREY)


def _subsample_indices(indices: np.ndarray) -> np.ndarray:
    """Return at most `MAX_DRAWN_POINTS` of `indices`, in a fixed random order, so that no class hides another."""
    return np.random.default_rng(0).permutation(indices)[:MAX_DRAWN_POINTS]


def colours(values: ArrayLike, *, log: bool = False) -> np.ndarray:
    """Map values to the colours that `field` uses, for example to pass them to `io.write_ply`.

    Args:
        values: [N] values. A non-finite value is grey.
        log: Whether to use a logarithmic scale, which shows the top four decades.

    Returns:
        [N, 3] RGB colours of dtype uint8.

    Example:
        >>> colours([0.0, 1.0, float("nan")]).tolist()
        [[68, 1, 84], [253, 231, 36], [204, 204, 204]]
    """
    from matplotlib import colormaps

    values = _to_float_array("values", values)
    normalised_values = _make_colour_norm(values, log)(values)
    rgb = colormaps[COLOUR_MAP](normalised_values, bytes=True)[:, :3]
    rgb[~np.isfinite(values)] = round(255 * NO_VALUE_GREY)
    return rgb


def save(figure: Figure | SubFigure, path: PathLike) -> None:
    """Write a matplotlib figure atomically: an error leaves no partial file.

    Args:
        figure: The figure, such as `ax.figure`. For a subfigure, the figure that contains it is written.
        path: The output file. Its extension selects the format, which is PNG if there is none.

    Example:
        >>> from tempfile import TemporaryDirectory
        >>> from matplotlib.figure import Figure
        >>> with TemporaryDirectory() as directory:
        ...     save(Figure(), f"{directory}/empty.png")
    """
    with write_atomically(path) as file:
        figure.figure.savefig(file, format=Path(path).suffix[1:].lower() or "png", dpi=130)


# Shapes


def _project_to_3d(m: Manifold, paths: ArrayLike | None = None) -> np.ndarray:
    """Return the [..., 3] plot coordinates of the points of `m`, or of [..., D] `paths` on it. Missing points are NaN.

    The origin is the centroid of `m`. For D > 3 the axes are its leading principal axes, and for D < 3 zeros are added.
    """
    points = m.points.detach().double()
    finite_points = points[points.isfinite().all(1)]
    centroid = finite_points.mean(0)
    ambient_dim = points.shape[1]
    if ambient_dim > 3:
        sample = finite_points[:: 1 + len(finite_points) // PCA_SAMPLE_COUNT] - centroid
        axes = eigh(sample.T @ sample)[1][:, -3:].flip(1)
    else:
        axes = torch.eye(ambient_dim, 3).to(points)
    positions = points if paths is None else convert_to_tensor("paths", paths).to(points)
    projected = (positions - centroid) @ axes
    return to_numpy(projected.where(projected.isfinite().all(-1, keepdim=True), torch.nan))


def _project_paths(m: Manifold, paths: ArrayLike) -> np.ndarray:
    """Return the plot coordinates of [P, ..., D] `paths` as [walkers, 3, P]."""
    projected = _project_to_3d(m, paths)
    return projected.reshape(len(projected), -1, 3).transpose(1, 2, 0)


def _select_drawable_faces(m: Manifold) -> np.ndarray | None:
    """Return the [F, 3] faces of `m` that have no missing vertex, or None for a cloud."""
    if m.faces is None:
        return None
    is_finite = m.points.isfinite().all(1)
    return to_numpy(m.faces[is_finite[m.faces].all(1)])


def _get_up_vector(up: str) -> np.ndarray:
    """Return the [3] unit vector of the axis named `up`."""
    check_choice("up", up, *AXIS_NAMES)
    return np.eye(3)[AXIS_NAMES.index(up)]


def _choose_view_direction(points: np.ndarray, towards: int | None, up_vector: np.ndarray) -> np.ndarray:
    """Return the [3] unit vector from the origin to the camera, for centred [N, 3] `points`.

    It is the axis of least variance, which shows the broad side of the shape, tilted towards the point of index
    `towards`, or slightly upwards if that is None.
    """
    points = np.nan_to_num(points)  # a missing point moves to the origin, where it adds no variance
    variances, principal_axes = np.linalg.eigh(points.T @ points)
    normal = principal_axes[:, 0]
    # The small offsets keep the tilt from being zero, or exactly orthogonal to an axis-aligned normal.
    if towards is None:
        tilt = up_vector + 0.1
        normal_weight = 1.5
    else:
        tilt = points[towards] + 1e-12
        normal_weight = 1 - variances[0] / variances[2]  # 0 for a round shape, and 1 for a flat one
    tilt /= np.linalg.norm(tilt)
    direction = np.copysign(normal_weight, normal @ tilt) * normal + 0.5 * tilt
    return direction / np.linalg.norm(direction)


def _draw_triangles(ax: Axes3D, corners: np.ndarray, face_colours: np.ndarray, view_direction: np.ndarray) -> None:
    """Draw triangles with [F, 3, 3] `corners` and [F, 3] `face_colours`, lit from the camera on both sides."""
    from mpl_toolkits.mplot3d.art3d import Poly3DCollection

    normals = np.cross(corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0])
    brightness = 0.55 + 0.45 * np.abs(normals @ view_direction) / (np.linalg.norm(normals, axis=1) + 1e-300)
    shaded_colours = face_colours * brightness[:, None]
    ax.add_collection3d(Poly3DCollection(corners, facecolors=shaded_colours, linewidths=0, antialiased=False))


def _set_camera(ax: Axes3D, points: np.ndarray, view_direction: np.ndarray, up: str) -> None:
    """Fit the limits of `ax` to the finite [n, 3] `points` with equal scales, and look from `view_direction`."""
    lower_corner = points.min(0)
    extent = points.max(0) - lower_corner
    extent = np.maximum(extent, MIN_EXTENT_RATIO * extent.max())
    ax.set(**{f"{axis}lim": (start, start + length) for axis, start, length in zip(AXIS_NAMES, lower_corner, extent)})
    east, north, vertical = np.roll(view_direction, 2 - AXIS_NAMES.index(up))
    elevation = np.degrees(np.arcsin(vertical))
    azimuth = np.degrees(np.arctan2(north, east))
    ax.view_init(elevation, azimuth, vertical_axis=up)
    ax.set_box_aspect(extent, zoom=1.1)


def _draw_shape(
    ax: Axes3D,
    m: Manifold,
    points: np.ndarray,
    values: np.ndarray,
    convert_to_rgb: Callable[[np.ndarray], np.ndarray],
    view_direction: np.ndarray,
    up: str,
) -> None:
    """Draw `m` at the [N, 3] `points`. `convert_to_rgb` colours the [N, ...] `values`, or their means over faces."""
    is_present = np.isfinite(points[:, 0])
    faces = _select_drawable_faces(m)
    if faces is not None and len(faces) <= MAX_DRAWN_FACES:
        _draw_triangles(ax, points[faces], convert_to_rgb(values[faces].mean(1)), view_direction)
    else:
        drawn_indices = _subsample_indices(np.flatnonzero(is_present))
        point_colours = convert_to_rgb(values[drawn_indices])
        marker_area = min(70.0, max(1.0, 2.5e5 / len(drawn_indices)))
        ax.scatter(*points[drawn_indices].T, c=point_colours, s=marker_area, linewidths=0, depthshade=False)
    _set_camera(ax, points[is_present], view_direction, up)
    ax.set_axis_off()
    ax.collections[-1].set_clip_on(False)  # the zoomed shape may extend beyond the axes


def field(
    m: ShapeLike,
    values: ArrayLike | None = None,
    *,
    ax: Axes3D | None = None,
    log: bool = False,
    title: str | None = None,
    towards: int | None = None,
    up: str = DEFAULT_UP_AXIS,
    colorbar: bool = True,
) -> Axes3D:
    """Draw a shape, coloured by a scalar field.

    Missing points are omitted. Points with more than three coordinates are drawn along their principal axes, and a mesh
    of more than 90,000 faces is drawn as points.

    Args:
        m: The shape.
        values: [N] or [N, 1] values. A non-finite value is grey. None draws the whole shape in grey.
        ax: Axes with `projection="3d"`. None creates a pyplot figure.
        log: Whether to use a logarithmic scale, which shows the top four decades.
        title: Title of the axes.
        towards: Index of a point whose side of the shape faces the camera.
        up: The vertical axis: "x", "y" or "z". Brains and surveys need "z".
        colorbar: Whether to add a colour bar for `values`.

    Returns:
        The axes.

    Example:
        >>> from matplotlib.figure import Figure
        >>> from torchhk import shapes
        >>> points, faces = shapes.icosphere(1)
        >>> ax = field((points, faces), points[:, 1], ax=Figure().add_subplot(projection="3d"), title="height")
    """
    from matplotlib.cm import ScalarMappable

    m = as_manifold(m, "m")
    point_values = np.full(len(m), np.nan) if values is None else _check_point_values(m, values)
    points = _project_to_3d(m)
    view_direction = _choose_view_direction(points, towards, _get_up_vector(up))
    axes: Axes3D = _ensure_axes(ax, "3d")
    point_values = np.where(np.isfinite(points[:, 0]), point_values, np.nan)
    colour_scale = ScalarMappable(_make_colour_norm(point_values, log), COLOUR_MAP)
    _draw_shape(axes, m, points, point_values, partial(_map_to_rgb, colour_scale=colour_scale), view_direction, up)
    axes.set_title(title or "", parse_math=False)
    if colorbar and values is not None:
        axes.figure.colorbar(colour_scale, ax=axes, shrink=0.6)
    return axes


def _fit_rotation(points: np.ndarray, images: np.ndarray) -> np.ndarray:
    """Return the [3, 3] rotation R that brings the centred [N, 3] `points` @ R nearest to `images` (Kabsch, 1976)."""
    left, _, right = np.linalg.svd(np.nan_to_num(points).T @ np.nan_to_num(images))
    return left * [1, 1, np.linalg.det(left @ right)] @ right


def correspondence_figure(m: ShapeLike, other: ShapeLike, result: Correspondence, up: str = DEFAULT_UP_AXIS) -> Figure:
    """Draw `other` coloured by position, beside `m` with the colours that a dense map carries across.

    `m` is rotated to show the same side. Stripes show errors that are too small to change the colour.

    Args:
        m: The shape that is mapped.
        other: The shape that it is mapped to.
        result: The result of `find_correspondence(m, other)`.
        up: The vertical axis: "x", "y" or "z".

    Returns:
        A matplotlib figure that pyplot does not manage. `save` writes it.

    Example:
        >>> from torchhk import shapes, signatures
        >>> straight, bent = shapes.creature(3, 2), shapes.creature(3, 2, pose=1)
        >>> len(correspondence_figure(bent, straight, signatures.find_correspondence(bent, straight)).axes)
        2
    """
    from matplotlib.figure import Figure

    m = as_manifold(m, "m")
    other = as_manifold(other, "other")
    if len(result.targets) != len(m):
        raise ValueError(f"result maps {len(result.targets)} points, but m has {len(m)}: pass the shapes in its order")
    other_points = _project_to_3d(other)
    view_direction = _choose_view_direction(other_points, None, _get_up_vector(up))
    points = _project_to_3d(m)
    points = points @ _fit_rotation(points, to_numpy(result.transfer_values(other_points)))

    positions = np.nan_to_num(other_points)
    positions = positions @ np.linalg.eigh(positions.T @ positions)[1]
    extent = np.ptp(positions, axis=0)
    fractions = (positions - positions.min(0)) / np.maximum(extent, MIN_EXTENT_RATIO * extent.max())
    stripes = STRIPE_CONTRAST * np.sin(np.pi * STRIPE_COUNT * fractions[:, -1:]) ** 2
    rgb = (STRIPE_CONTRAST + (1 - STRIPE_CONTRAST) * fractions) * (1 - stripes)
    transferred_rgb = to_numpy(result.transfer_values(rgb))

    figure = Figure((9, 5))
    other_ax, ax = figure.subplots(1, 2, subplot_kw={"projection": "3d"})
    figure.subplots_adjust(left=0.03, right=0.97, bottom=0.07, top=0.85)  # the zoomed shapes extend beyond their axes
    _draw_shape(other_ax, other, other_points, rgb, np.asarray, view_direction, up)
    _draw_shape(ax, m, points, transferred_rgb, np.asarray, view_direction, up)
    figure.suptitle(f"colours by position (left), and transferred by the map (right): score {result.score:.2f}")
    return figure


def trajectories(m: ShapeLike, paths: ArrayLike, *, ax: Axes3D | None = None, **options: Any) -> Axes3D:
    """Draw the paths of walkers over a shape.

    Args:
        m: The shape.
        paths: [P, ..., D] positions at P successive times, such as `Walk.paths`.
        ax: Axes with `projection="3d"`. None creates a pyplot figure.
        **options: Keyword arguments of `field`.

    Returns:
        The axes.

    Example:
        >>> from matplotlib.figure import Figure
        >>> from torchhk import shapes
        >>> points, faces = shapes.icosphere(1)
        >>> ax = trajectories((points, faces), points[faces[0]], ax=Figure().add_subplot(projection="3d"))
        >>> len(ax.lines)
        1
    """
    m = as_manifold(m, "m")
    axes = field(m, ax=ax, **options)
    axes.computed_zorder = False  # draw the paths in front of the shape, whatever their depth
    for x, y, z in _project_paths(m, paths):
        axes.plot(x, y, z, linewidth=0.7, zorder=3)
    return axes


def _select_panel_indices(count: int) -> np.ndarray:
    """Return up to `MAX_PANELS_PER_SIDE` evenly spaced indices from 0 to `count - 1`."""
    return np.linspace(0, count - 1, min(count, MAX_PANELS_PER_SIDE)).round().astype(int)


def kernel_figure(
    m: ShapeLike,
    kernel: torch.Tensor | np.ndarray,
    sources: Sequence[int],
    times: Sequence[float],
    up: str = DEFAULT_UP_AXIS,
) -> Figure:
    """Draw a heat kernel as a grid of `field` panels, with up to four sources down and four times across.

    Args:
        m: The shape.
        kernel: [T, S, N] kernel.
        sources: [S] point indices of the sources.
        times: [T] times.
        up: The vertical axis: "x", "y" or "z".

    Returns:
        A matplotlib figure that pyplot does not manage. `save` writes it.

    Example:
        >>> from torchhk import shapes
        >>> points, faces = shapes.icosphere(1)
        >>> kernel = shapes.sphere_kernel(points[:1], points, [0.2, 0.5])
        >>> kernel_figure((points, faces), kernel, [0], [0.2, 0.5]).axes[1].get_title()
        'source 0, t = 0.5'
    """
    from matplotlib.figure import Figure

    source_indices = _select_panel_indices(len(sources))
    time_indices = _select_panel_indices(len(times))
    figure = Figure((4 * len(time_indices), 3.4 * len(source_indices)), layout="constrained")
    panels = figure.subplots(len(source_indices), len(time_indices), squeeze=False, subplot_kw={"projection": "3d"})
    for panel_row, source_index in zip(panels, source_indices):
        source = sources[source_index]
        for ax, time_index in zip(panel_row, time_indices):
            title = f"source {source}, t = {times[time_index]:.3g}"
            field(m, kernel[time_index][source_index], ax=ax, title=title, towards=source, up=up)
    return figure


def interactive(
    m: ShapeLike,
    values: ArrayLike | None = None,
    *,
    log: bool = False,
    paths: ArrayLike | None = None,
    up: str = DEFAULT_UP_AXIS,
) -> plotly.graph_objects.Figure:
    """Draw a shape as a Plotly figure that can be rotated in a notebook. This needs the extra `viewer`.

    Args:
        m: The shape.
        values: [N] or [N, 1] values that colour the shape. None draws it in grey.
        log: Whether to use a logarithmic scale, which shows the top four decades.
        paths: [P, ..., D] paths of walkers to draw over the shape, as in `trajectories`.
        up: The vertical axis: "x", "y" or "z".

    Returns:
        The Plotly figure.

    Example:
        >>> from torchhk import shapes
        >>> points, faces = shapes.icosphere(1)
        >>> interactive((points, faces), points[:, 1]).data[0].type
        'mesh3d'
    """
    try:
        import plotly.graph_objects as go
    except ImportError as error:
        raise ImportError("plot.interactive needs Plotly: install torchhk with the extra [viewer]") from error
    m = as_manifold(m, "m")
    x, y, z = _project_to_3d(m).T
    intensity = None
    if values is not None:
        intensity = np.where(np.isfinite(x), _check_point_values(m, values), np.nan)
        if log:
            intensity = np.log10(np.maximum(intensity, LOG_SCALE_RANGE * np.nanmax(intensity)))

    faces = _select_drawable_faces(m)
    if faces is None:
        marker = {
            "size": 2,
            "color": "lightgrey" if intensity is None else intensity,
            "colorscale": COLOUR_MAP,
            "showscale": intensity is not None,
        }
        traces = [go.Scatter3d(x=x, y=y, z=z, mode="markers", marker=marker)]
    else:
        i, j, k = faces.T
        traces = [
            go.Mesh3d(x=x, y=y, z=z, i=i, j=j, k=k, intensity=intensity, colorscale=COLOUR_MAP, color="lightgrey")
        ]
    if paths is not None:
        traces += [go.Scatter3d(x=path[0], y=path[1], z=path[2], mode="lines") for path in _project_paths(m, paths)]

    camera = {"up": dict(zip(AXIS_NAMES, _get_up_vector(up)))}
    drag_mode = "turntable" if up == "z" else "orbit"  # Plotly's turntable mode always keeps z vertical
    scene = {"aspectmode": "data", "camera": camera, "dragmode": drag_mode}
    return go.Figure(traces, {"scene": scene, "showlegend": False, "margin": dict.fromkeys("lrtb", 0)})


# Curves and scatter plots


def signatures(
    times: ArrayLike, curves: ArrayLike, labels: Sequence[str] | None = None, *, ax: Axes | None = None
) -> Axes:
    """Draw heat kernel signatures against time, on logarithmic axes.

    Args:
        times: [T] positive times.
        curves: [M, T] signatures, or one of shape [T].
        labels: M labels for a legend.
        ax: The axes. None creates a pyplot figure.

    Returns:
        The axes.

    Example:
        >>> from matplotlib.figure import Figure
        >>> ax = signatures([0.1, 1.0], [[0.8, 0.1], [0.9, 0.2]], ["flat", "curved"], ax=Figure().add_subplot())
        >>> len(ax.lines)
        2
    """
    ax = _ensure_axes(ax)
    lines = ax.loglog(to_numpy(check_times(times)), np.atleast_2d(_to_float_array("curves", curves)).T)
    ax.set(xlabel="$t$", ylabel="$K_t(x, x)$")
    _add_legend(ax, lines, labels)
    return ax


def calibration(result: Calibration, *, ax: Axes | None = None) -> Axes:
    """Draw the loss (the root mean squared logarithmic error) at each step of `Manifold.calibrate`.

    Args:
        result: The result of `Manifold.calibrate`.
        ax: The axes. None creates a pyplot figure.

    Returns:
        The axes.

    Example:
        >>> from matplotlib.figure import Figure
        >>> from torchhk import Settings, shapes
        >>> m = Manifold(shapes.sphere(200), settings=Settings.paper(step=0.005))
        >>> ax = calibration(m.calibrate([0], [0.05], walkers=50, seed=0), ax=Figure().add_subplot())
    """
    ax = _ensure_axes(ax)
    ax.semilogy(to_numpy(result.losses), marker=".")
    ax.set(xlabel="step", ylabel="RMSLE", title=f"$\\eta_h$ = {result.eta:.4g}")
    return ax


def precision_recall(
    features: ArrayLike, labels: ArrayLike, *, ax: Axes | None = None, label: str | None = None
) -> Axes:
    """Draw the leave-one-out precision-recall curve of a retrieval, with its mean average precision in the legend.

    Args:
        features: [shapes, words] feature vectors.
        labels: The class of each shape.
        ax: The axes. None creates a pyplot figure.
        label: Name of the curve in the legend.

    Returns:
        The axes.

    Example:
        >>> from matplotlib.figure import Figure
        >>> features = [[1.0, 0.0], [0.9, 0.1], [0.0, 1.0], [0.1, 0.9]]
        >>> ax = precision_recall(features, [0, 0, 1, 1], ax=Figure().add_subplot(), label="HKS")
        >>> ax.lines[0].get_label()
        'HKS: mAP 1.000'
    """
    ax = _ensure_axes(ax)
    curve = evaluation.precision_recall(features, labels)
    score = evaluation.mean_average_precision(features, labels)
    prefix = f"{label}: " if label else ""
    ax.plot(curve.recall, curve.precision, label=f"{prefix}mAP {score:.3f}")
    ax.set(xlabel="recall", ylabel="precision", xlim=(0, 1.02), ylim=(0, 1.02))
    _add_legend(ax, *ax.get_legend_handles_labels())
    return ax


def mds(values: ArrayLike, labels: ArrayLike | None = None, *, ax: Axes | None = None, p: float = 2) -> Axes:
    """Draw vectors as points in the plane, positioned by classical multidimensional scaling.

    Args:
        values: [M, C] vectors, such as signatures.
        labels: The class of each vector, which sets its colour and its entry in the legend.
        ax: The axes. None creates a pyplot figure.
        p: Order of the Lp distances that the layout approximates.

    Returns:
        The axes.

    Example:
        >>> from matplotlib.figure import Figure
        >>> ax = mds(torch.eye(4), ["cat", "cat", "dog", "dog"], ax=Figure().add_subplot())
        >>> len(ax.collections)
        2
    """
    ax = _ensure_axes(ax)
    x, y = to_numpy(evaluation.mds(values, p=p)).T
    point_labels = np.zeros(len(x)) if labels is None else np.asarray(labels)
    classes = np.unique(point_labels)
    handles = [ax.scatter(x[point_labels == name], y[point_labels == name], s=18) for name in classes]
    ax.set_aspect("equal", adjustable="datalim")
    _add_legend(ax, handles, None if labels is None else list(map(str, classes)))
    return ax


def embedding(
    coordinates: ArrayLike,
    colours: ArrayLike | None = None,
    *,
    ax: Axes | None = None,
    first: int = 1,
    legend: bool = True,
) -> Axes:
    """Draw the first two diffusion coordinates as a scatter plot.

    Args:
        coordinates: [N, C] diffusion coordinates. If C is 1, the coordinate is drawn against the point index.
        colours: [N] floats, which get a colour bar, or [N] class labels, which get a legend if there are at most 20.
        ax: The axes. None creates a pyplot figure.
        first: Number of the first coordinate in the axis labels.
        legend: Whether to add the colour bar or the legend.

    Returns:
        The axes.

    Example:
        >>> from matplotlib.figure import Figure
        >>> ax = embedding([[0.0, 1.0], [1.0, 0.0]], ["stem", "neuron"], ax=Figure().add_subplot())
        >>> ax.get_ylabel()
        'diffusion coordinate 2'
    """
    from matplotlib import colormaps
    from matplotlib.lines import Line2D

    ax = _ensure_axes(ax)
    positions = _to_float_array("coordinates", check_rows("coordinates", coordinates))
    point_count = len(positions)
    if colours is None:
        colour_values = np.zeros(point_count, int)
    else:
        colour_values = to_numpy(colours) if isinstance(colours, torch.Tensor) else np.asarray(colours)
    if colour_values.shape != (point_count,):
        raise ValueError(f"colours must have shape [{point_count}], got {list(colour_values.shape)}")

    if positions.shape[1] == 1:
        positions = np.column_stack([np.arange(point_count), positions])
        ax.set(xlabel="point", ylabel=f"diffusion coordinate {first}")
    else:
        ax.set(xlabel=f"diffusion coordinate {first}", ylabel=f"diffusion coordinate {first + 1}")
    drawn_indices = _subsample_indices(np.arange(point_count))
    x, y = positions[drawn_indices, :2].T
    marker_area = min(25.0, max(1.0, 2e4 / len(drawn_indices)))
    style: dict[str, Any] = {"s": marker_area, "linewidths": 0, "rasterized": True}

    if colour_values.dtype.kind == "f":
        markers = ax.scatter(x, y, c=colour_values[drawn_indices], cmap=COLOUR_MAP, **style)
        if legend:
            ax.figure.colorbar(markers, ax=ax)
        return ax

    classes, class_indices = np.unique(colour_values, return_inverse=True)
    palette = colormaps["tab10" if len(classes) <= 10 else "tab20"]
    ax.scatter(x, y, c=palette(class_indices[drawn_indices] % palette.N), **style)
    if legend and colours is not None and len(classes) <= palette.N:
        handles = [Line2D([], [], linestyle="", marker="o", color=palette(index)) for index in range(len(classes))]
        _add_legend(ax, handles, list(map(str, classes)), loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    return ax
