"""The argument parser of the command line, and the conversion of its options to `Settings` and column selections."""

from argparse import ArgumentParser, ArgumentTypeError, BooleanOptionalAction, Namespace
from dataclasses import fields, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any, NoReturn

import torch

from ..io.columns import Columns
from ..plot import AXIS_NAMES, DEFAULT_UP_AXIS
from ..settings import Settings

_USAGE_STATUS = 2  # argparse's exit status for invalid arguments
_SETTINGS_GROUPS = ("charts", "walk", "estimator", "laplacian")  # the fields of `Settings` that options can override


class _OneLineErrorParser(ArgumentParser):
    """A parser that reports an error in one line, without the usage text."""

    def error(self, message: str) -> NoReturn:
        self.exit(_USAGE_STATUS, f"torchhk: error: {message} (see '{self.prog} --help')\n")


def build_parser() -> ArgumentParser:
    """Return the parser of all commands. It stores the name of the selected one as `command`."""
    parser = _OneLineErrorParser(
        prog="torchhk", description="Heat kernels of meshes, point clouds and high-dimensional data."
    )
    parser.add_argument("--version", action="version", version=f"torchhk {version('torchhk')}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, add_arguments, summary in (
        ("demo", _add_demo_arguments, "compare both methods with the exact kernel of a sphere"),
        ("kernel", _add_kernel_arguments, "compute the heat kernel from source points to all points"),
        ("hks", _add_hks_arguments, "compute heat kernel signatures: the kernel's diagonal at each point"),
        ("embed", _add_embed_arguments, "compute the diffusion coordinates of a data set"),
        ("match", _add_match_arguments, "map each point of one surface to the corresponding point of another"),
        ("index", _add_index_arguments, "index shapes for retrieval; a shape's label is its directory's name"),
        ("query", _add_query_arguments, "list the indexed shapes nearest to a shape"),
    ):
        add_arguments(commands.add_parser(name, help=summary))
    return parser


def _add_demo_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "-o", "--output", "--plot", type=Path, default=Path("torchhk-demo.png"), help="the output image file"
    )
    _add_device_argument(parser)


def _add_kernel_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--sources", nargs="+", type=int, required=True, help="zero-based point indices")
    _add_output_argument(parser, "an .npz file (default: print a summary of each row)", required=False)
    _add_heat_arguments(parser, times_required=True)


def _add_hks_arguments(parser: ArgumentParser) -> None:
    _add_output_argument(parser, "an .npz file, or a .ply file coloured by the signature at the middle time")
    _add_heat_arguments(parser, times_required=False)


def _add_embed_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("data", type=Path, help="a .csv, .tsv, .txt or .npy file, with one row for each point")
    _add_output_argument(parser, "a .csv, .npy or .npz file")
    parser.add_argument("--components", type=int, default=15, help="the number of coordinates (default: %(default)s)")
    parser.add_argument(
        "--neighbours", type=int, default=10, help="the number of graph neighbours per point (default: %(default)s)"
    )
    parser.add_argument(
        "--metric",
        choices=["euclidean", "cosine", "precomputed"],
        default="euclidean",
        help="the distance between rows; with 'precomputed' the table is their square matrix (default: %(default)s)",
    )
    parser.add_argument(
        "--alpha", type=float, default=1.0, help="the power of the density normalisation, 0 to 1 (default: %(default)s)"
    )
    parser.add_argument(
        "--columns", nargs="+", help="the feature columns, by name or zero-based index (default: all numeric columns)"
    )
    for option, description in (
        ("--exclude", "columns that are not features"),
        ("--keep", "columns that are features even if they look like identifiers or dominate the distances"),
    ):
        parser.add_argument(
            option, nargs="+", action="extend", default=[], type=parse_column, metavar="COLUMN", help=description
        )
    parser.add_argument("--labels", metavar="COLUMN", help="the column that colours the plot; it is not a feature")
    parser.add_argument("--standardise", action="store_true", help="scale each feature to zero mean and unit variance")
    parser.add_argument("--root", type=int, help="add the pseudotime from the row with this zero-based index")
    parser.add_argument("--plot", type=Path, metavar="IMAGE", help="plot the first coordinates, as PNG, PDF or SVG")
    _add_device_argument(parser)


def _add_match_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("shape", type=Path, help="the mesh or point cloud file whose points are mapped")
    parser.add_argument("other", type=Path, help="the mesh or point cloud file that they are mapped to")
    _add_output_argument(parser, "an .npz file, or a .txt file with one zero-based index a line", required=False)
    parser.add_argument(
        "--landmarks", nargs="+", type=_parse_landmark, metavar="I:J", help="known pairs of zero-based point indices"
    )
    parser.add_argument(
        "--plot",
        type=Path,
        metavar="IMAGE",
        default=Path("torchhk-match.png"),
        help="the picture of transferred colours, as PNG, PDF or SVG (default: %(default)s)",
    )
    _add_up_argument(parser)
    _add_reader_arguments(parser)


def _add_index_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("paths", nargs="+", type=Path, help="shape files, and directories to search recursively")
    _add_output_argument(parser, "an .npz file")
    parser.add_argument(
        "--words", type=int, default=64, help="the length of a shape's descriptor (default: %(default)s)"
    )
    parser.add_argument(
        "--report", action="store_true", help="use fixed times in the files' units, as in a published study"
    )
    _add_reader_arguments(parser)


def _add_query_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("index", type=Path, help="a file from 'torchhk index'")
    parser.add_argument("shape", type=Path, help="a mesh or point cloud file")
    parser.add_argument("-k", type=int, default=5, help="the number of shapes to list (default: %(default)s)")
    _add_reader_arguments(parser)


def _add_output_argument(parser: ArgumentParser, description: str, required: bool = True) -> None:
    parser.add_argument("-o", "--output", type=Path, required=required, help=description)


def _add_device_argument(parser: ArgumentParser) -> None:
    parser.add_argument("--device", type=_parse_device, default="cpu", help="cpu (the default) or cuda")


def _add_up_argument(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--up", choices=AXIS_NAMES, default=DEFAULT_UP_AXIS, help="the plot's vertical axis (default: %(default)s)"
    )


def _add_reader_arguments(parser: ArgumentParser) -> None:
    """Add the options of every command that reads shapes."""
    parser.add_argument(
        "--columns", nargs="+", help="a table's coordinate columns, by name or zero-based index, or 'all'"
    )
    parser.add_argument("--dim", type=int, help="a cloud's intrinsic dimension (default: estimated)")
    parser.add_argument("--repair", action=BooleanOptionalAction, help="weld seams and remove outliers (default: on)")
    _add_device_argument(parser)


def _add_heat_arguments(parser: ArgumentParser, times_required: bool) -> None:
    """Add the arguments that `kernel` and `hks` share."""
    parser.add_argument("shape", type=Path, help="a mesh or point cloud file")
    parser.add_argument(
        "--times", nargs="+", type=float, required=times_required, help="diffusion times, in the file's units squared"
    )
    parser.add_argument("--relative", action="store_true", help="interpret the times as multiples of the area")
    parser.add_argument(
        "--method", choices=["auto", "walk", "laplacian"], default="auto", help="the method (default: %(default)s)"
    )
    parser.add_argument(
        "--boundary", choices=["reflect", "absorb"], help="the boundary condition (default: the stored one, or reflect)"
    )
    parser.add_argument("--walkers", type=int, help="the number of walkers per source")
    parser.add_argument("--seed", type=int, help="the random seed, for reproducible walks")
    parser.add_argument("--stderr", action="store_true", help="use random walks, and also store the standard error")
    parser.add_argument("--plot", type=Path, metavar="IMAGE", help="also plot the result, as PNG, PDF or SVG")
    _add_up_argument(parser)
    _add_reader_arguments(parser)
    _add_settings_arguments(parser)


def _add_settings_arguments(parser: ArgumentParser) -> None:
    """Add `--paper`, and the options that `build_settings` matches by name with the fields of `Settings`."""
    group = parser.add_argument_group(
        "settings",
        "Each option overrides the default, the setting of a stored manifold, or that of --paper. "
        "The paper's symbols are in parentheses.",
    )
    group.add_argument("--paper", action="store_true", help="use the algorithm of Aumentado-Armstrong and Siddiqi")
    group.add_argument("--neighbours", type=int, help="the number of points in a chart's fit (k)")
    group.add_argument("--rings", type=int, help="the number of vertex rings in a mesh chart's fit")
    group.add_argument("--mesh", choices=["triangles", "fitted"], help="the type of a mesh's charts")
    group.add_argument("--sharing", type=float, help="share each chart among k/SHARING points (l)")
    group.add_argument(
        "--no-coarsen", dest="coarsen", action="store_const", const=False, help="use every point of a dense cloud"
    )
    group.add_argument("--integrator", choices=["euler", "srk"], help="Euler-Maruyama or stochastic Runge-Kutta steps")
    group.add_argument(
        "--lookup", choices=["graph", "faiss"], help="search for the next chart among neighbours or among all points"
    )
    group.add_argument("--step", type=float, help="the time step (h_s)")
    group.add_argument("--jump", type=float, help="the time between chart transitions (T_delta)")
    group.add_argument("--flat-after", type=float, help="ignore the metric after this fraction of the last time (tau)")
    group.add_argument(
        "--compile",
        action=BooleanOptionalAction,
        help="always or never compile the walkers' step (default: a walk of about a second or more is compiled)",
    )
    group.add_argument("--eta", type=float, help="the density estimate's bandwidth factor (default: calibrated)")
    group.add_argument("--share", type=float, help="estimate the density at this fraction of the points (r)")
    group.add_argument("--operator", choices=["delaunay", "cotangent", "belkin"], help="the Laplacian of a mesh")


def _parse_device(name: str) -> torch.device:
    device_type, _, index = name.partition(":")
    is_available_gpu = device_type == "cuda" and int(index or 0) < torch.cuda.device_count()
    if name != "cpu" and not is_available_gpu:
        raise ArgumentTypeError(f"there is no device {name!r}: use cpu or an available CUDA device")
    return torch.device(name)


def _parse_landmark(token: str) -> tuple[int, int]:
    index, _, other_index = token.partition(":")
    if not (index.isdecimal() and other_index.isdecimal()):
        raise ArgumentTypeError(f"a landmark must be two indices, as in 12:345, got {token!r}")
    return int(index), int(other_index)


def parse_column(token: str) -> str | int:
    """Return `token` as a column index if it is a non-negative integer, and otherwise as a column name."""
    return int(token) if token.isdecimal() else token


def parse_columns(tokens: list[str] | None) -> Columns:
    """Convert the values of `--columns` to the `columns` argument of the readers."""
    if tokens is None:
        return None
    if tokens == ["all"]:
        return "all"
    return [parse_column(token) for token in tokens]


def build_settings(arguments: Namespace, defaults: Settings) -> Settings:
    """Return `defaults`, or the paper's settings under `--paper`, with the fields that `arguments` set replaced."""
    settings = Settings.paper() if arguments.paper else defaults
    overrides = {name: value for name, value in vars(arguments).items() if value is not None}
    # Some options apply only to fitted charts or to the kernel density estimator, and therefore imply them.
    if overrides.get("lookup") == "faiss" or overrides.get("sharing"):
        overrides.setdefault("mesh", "fitted")
    if "eta" in overrides or "share" in overrides:
        overrides["kind"] = "kde"
    groups: dict[str, Any] = {}
    for group_name in _SETTINGS_GROUPS:
        group = getattr(settings, group_name)
        changes = {field.name: overrides[field.name] for field in fields(group) if field.name in overrides}
        groups[group_name] = replace(group, **changes)
    return replace(settings, **groups)
