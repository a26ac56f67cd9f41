"""The command line and the plots."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from helpers import make_bumpy_sphere
from matplotlib.figure import Figure
from matplotlib.image import imread
from mpl_toolkits.mplot3d.proj3d import proj_transform

import torchhk
from torchhk import Manifold, Settings, io, plot, shapes
from torchhk.cli import main


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    """Run each test in a temporary directory that holds shape.ply."""
    monkeypatch.chdir(tmp_path)
    io.write_ply("shape.ply", *make_bumpy_sphere(2))
    return tmp_path


def test_demo_prints_small_errors_and_writes_an_image():
    process = subprocess.run([sys.executable, "-m", "torchhk", "demo"], capture_output=True, text=True, check=True)
    errors = [float(line.split()[3]) for line in process.stdout.splitlines() if "L1 error" in line]
    assert len(errors) == 2
    assert max(errors) < 0.05
    assert imread("torchhk-demo.png").std() > 0.1


@pytest.mark.parametrize(
    ("flags", "settings", "options"),
    [
        ("", None, {}),
        ("--method walk --walkers 300 --seed 1", None, {"method": "walk", "walkers": 300, "seed": 1}),
        (
            "--paper --step .01 --jump .05 --integrator srk --eta .5 --seed 1",
            Settings.paper(step=0.01, jump=0.05, integrator="srk", eta=0.5),
            {"seed": 1},
        ),
    ],
)
def test_kernel_equals_the_library(flags, settings, options, device):
    flags += f" --device {device}"
    assert main(f"kernel shape.ply --sources 0 50 --times 0.3 0.5 -o out.npz --plot out.png {flags}".split()) == 0
    expected = (
        Manifold(*make_bumpy_sphere(2), settings=settings).to(device).heat_kernel([0, 50], [0.3, 0.5], **options).cpu()
    )
    with np.load("out.npz") as stored:
        torch.testing.assert_close(torch.as_tensor(stored["kernel"]), expected)
        assert (stored["format_version"], stored["sources"].tolist()) == (1, [0, 50])
    assert imread("out.png").std() > 0.1


def test_hks_writes_arrays_or_a_coloured_ply(set_automatic_pair_count):
    set_automatic_pair_count(30)
    manifold = Manifold(*make_bumpy_sphere(2))
    options = ["--relative", "--times", "0.1", "--stderr", "--walkers", "64"]
    assert main(["hks", "shape.ply", "-o", "out.npz", *options]) == 0
    with np.load("out.npz") as stored:
        assert stored["times"] == pytest.approx(0.1 * float(manifold.mass.sum()))
        assert stored["hks"].shape == stored["stderr"].shape == (162, 1)
    assert main(["hks", "shape.ply", "-o", "out.PLY", "--plot", "out.svg"]) == 0
    import trimesh

    mesh = trimesh.load("out.PLY", process=False)
    assert np.array_equal(mesh.visual.vertex_colors[:, :3], plot.colours(manifold.hks()[:, 8], log=True))


@pytest.mark.parametrize("is_mesh", [True, False])
def test_missing_points_keep_their_rows_in_results_and_are_omitted_from_plots(is_mesh):
    points, faces = make_bumpy_sphere(3)
    missing = torch.tensor([[torch.nan] * 3, [0, torch.inf, 0]])
    io.write_ply("complete.ply", points, faces if is_mesh else None)
    io.write_ply("incomplete.ply", torch.cat([points, missing]), faces if is_mesh else None)
    for name in ("complete", "incomplete"):
        assert main(f"kernel {name}.ply --sources 5 --times 0.3 -o {name}.npz --plot {name}.png".split()) == 0
    with np.load("complete.npz") as complete, np.load("incomplete.npz") as incomplete:
        np.testing.assert_allclose(incomplete["kernel"][..., :-2], complete["kernel"], atol=1e-9)
        assert incomplete["mass"][-2:].tolist() == [0, 0]
    assert np.abs(imread("incomplete.png") - imread("complete.png")).mean() < 1e-3
    assert main(["hks", "incomplete.ply", "--times", "0.3", "-o", "out.ply"]) == 0
    np.testing.assert_array_equal(io.read("out.ply")[0][-2:], missing)
    assert np.isfinite(
        plot.interactive(torchhk.load("incomplete.ply"), points.new_ones(644), log=True).data[0].x[:-2]
    ).all()
    assert plot.colours([1, np.nan, 2])[1].tolist() == [204] * 3


@pytest.mark.parametrize(("options", "axis"), [({}, 1), ({"up": "x"}, 0), ({"up": "z"}, 2)])
def test_library_and_commands_use_the_same_vertical_axis(options, axis, monkeypatch):
    points, faces = shapes.icosphere(2)
    points[:, axis] *= 3
    io.write_ply("tall.ply", points, faces)
    manifold = Manifold(points, faces)
    figures = []
    monkeypatch.setattr(plot, "save", lambda figure, path: figures.append(figure))
    flags = "--times 1 -o out.npz --plot out.png " + "".join(f"--up {up}" for up in options.values())
    source = int(points[:, axis - 1].argmax())
    for command in (f"kernel tall.ply --sources {source}", "hks tall.ply"):
        assert main(f"{command} {flags}".split()) == 0
    figures.append(plot.kernel_figure(manifold, manifold.heat_kernel([source], [1]), [source], [1], **options))
    figures.append(plot.field(manifold, ax=Figure().add_subplot(projection="3d"), **options).figure)
    assert len(figures) == 4
    for figure in figures:
        screen_x, screen_y, _ = proj_transform(*points[points[:, axis].argsort()[[0, -1]]].T, figure.axes[0].get_proj())
        assert screen_y[1] - screen_y[0] > 10 * abs(screen_x[1] - screen_x[0])
    scene = plot.interactive(manifold, **options).layout.scene
    assert [scene.camera.up[name] for name in "xyz"] == np.eye(3)[axis].tolist()
    assert (scene.dragmode == "turntable") == (axis == 2)


@pytest.mark.parametrize("draw", [plot.field, plot.interactive])
def test_unknown_vertical_axis_is_rejected(draw):
    with pytest.raises(ValueError, match="up must be one of 'x', 'y', 'z', got 'xy'"):
        draw(Manifold(*make_bumpy_sphere(2)), up="xy")


def test_repair_can_be_disabled():
    points, faces = shapes.icosphere(1)
    offset_corners = points[faces] + 1e-7 * points[faces].mean(1, keepdim=True)
    io.write_ply("soup.ply", offset_corners.reshape(-1, 3), torch.arange(240).view(-1, 3))
    support_sizes = []
    for flag in ("--repair", "--no-repair"):
        assert main(f"kernel soup.ply --sources 0 --times 9 --method laplacian -o out.npz {flag}".split()) == 0
        with np.load("out.npz") as stored:
            support_sizes.append((stored["kernel"] > 0.01).sum())
    assert support_sizes == [240, 3]


def test_index_skips_an_unreadable_file(working_directory, capsys):
    for label, shape in (("ball", shapes.icosphere(2)), ("box", shapes.cube(6))):
        (working_directory / "all" / label).mkdir(parents=True)
        io.write_ply(working_directory / "all" / label / "a.ply", *shape)
    (working_directory / "all" / "box" / "corrupt.obj").write_text("v 0 0 0\nf 1 2 3\n")
    for _ in range(2):  # In the second run, the directory also holds the index.
        assert main(["index", "all", "-o", "all/index.npz", "--words", "8"]) == 0
        (line,) = capsys.readouterr().err.splitlines()
        assert "corrupt.obj" in line
    io.write_ply("query.ply", *shapes.cube(9))
    assert main(["query", "all/index.npz", "query.ply", "-k", "1"]) == 0
    assert capsys.readouterr().out.endswith("[box]\nmost common label: box\n")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("kernel none.ply --sources 0 --times 1 -o out.npz", "none.ply"),
        ("kernel empty.ply --sources 0 --times 1 -o out.npz", "empty"),
        ("kernel shape.ply --sources 999 --times 1 -o out.npz", "got 999"),
        ("kernel shape.ply --sources 0 --times -1 -o out.npz", "must be positive"),
        ("kernel shape.ply --sources 0 --times 1 -o out.txt", "must end in .npz"),
        ("kernel shape.ply --sources 0 --times 1 -o out.npz --plot no/out.png", "does not exist"),
        ("kernel shape.ply --sources 0 --times 1 -o out.npz --walkers 9999999999999", "GB"),
        ("kernel shape.ply --sources 0 --times 1 -o out.npz --device tpu", "no device"),
        ("kernel shape.ply --times 1 -o out.npz", "--sources"),
        ("hks shape.ply -o ./shape.ply", "also an input"),
        ("hks wide.npz --columns all -o out.ply", "three coordinates"),
        ("index . -o wide.npz", "also an input"),
        ("index none -o out.npz", "no file or directory"),
        ("query shape.ply shape.ply", "not a readable torchhk shape index"),
    ],
)
def test_failure_prints_one_line_and_writes_nothing(command, message, working_directory, capsys):
    (working_directory / "empty.ply").touch()
    np.savez("wide.npz", points=shapes.flat_torus(300).numpy())
    initial_files = {file: file.read_bytes() for file in working_directory.iterdir()}
    with pytest.raises(SystemExit) as exit_info:
        sys.exit(main(command.split()))
    (line,) = capsys.readouterr().err.splitlines()
    assert exit_info.value.code != 0
    assert message in line
    assert initial_files == {file: file.read_bytes() for file in working_directory.iterdir()}


def test_plots_show_their_data_and_do_not_parse_mathtext():
    manifold = Manifold(shapes.embed(shapes.sphere(300), 7))
    text = r"$\nonsense$"  # invalid as mathtext
    figure = Figure()
    shape_ax = figure.add_subplot(151, projection="3d")
    signature_ax, loss_ax, recall_ax, mds_ax = figure.subplots(1, 5)[1:]
    paths = manifold.walk([0], [0.1], walkers=3, paths=True).paths
    assert (
        len(
            plot.trajectories(
                manifold, paths, ax=shape_ax, values=manifold.hks([0.1])[:, 0], log=True, title=text
            ).lines
        )
        == 3
    )
    assert plot.signatures([1, 2], [[3, 4]], [text], ax=signature_ax).lines[0].get_xydata().tolist() == [[1, 3], [2, 4]]
    calibration = manifold.calibrate([0], [0.05], walkers=200)
    assert plot.calibration(calibration, ax=loss_ax).lines[0].get_ydata().tolist() == calibration.losses.tolist()
    labels = np.where(manifold.points[:, 0] > 0, text, "other")
    assert plot.precision_recall(manifold.points, labels, ax=recall_ax, label=text).lines[0].get_xdata()[-1] == 1
    assert len(plot.mds(manifold.points, labels, ax=mds_ax).collections) == 2
    plot.save(figure, "all.png")
    assert imread("all.png").std() > 0.05
    assert [trace.type for trace in plot.interactive(manifold, manifold.mass, paths=paths).data] == ["scatter3d"] * 4
    assert len(plot.interactive(torchhk.load("shape.ply")).data[0].i) == 320
    assert "300 points in R^7, cloud, dim=2" in repr(manifold)


def test_hks_uses_the_automatic_times_of_its_method():
    io.write_ply("coarse.ply", *make_bumpy_sphere(1))
    assert main(["hks", "coarse.ply", "--method", "laplacian", "-o", "out.npz"]) == 0
    with np.load("out.npz") as stored:
        torch.testing.assert_close(torch.as_tensor(stored["hks"]), torchhk.load("coarse.ply").hks(method="laplacian"))


def test_an_option_keeps_the_other_settings_of_a_stored_manifold():
    manifold = Manifold(*make_bumpy_sphere(1), settings=Settings(laplacian=torchhk.LaplacianSettings("belkin")))
    manifold.save("stored.npz")
    assert main(["hks", "stored.npz", "--times", "0.3", "--no-compile", "-o", "out.npz"]) == 0
    with np.load("out.npz") as stored:
        torch.testing.assert_close(torch.as_tensor(stored["hks"]), manifold.hks([0.3]))


def test_kernel_without_an_output_path_prints_each_row_and_writes_nothing(working_directory, capsys):
    assert main(["kernel", "shape.ply", "--sources", "0", "7", "--times", "0.1", "0.3"]) == 0
    rows = np.loadtxt(capsys.readouterr().out.splitlines()[1:-1])
    kernel = torchhk.load("shape.ply").heat_kernel([0, 7], [0.1, 0.3])
    expected = [
        [time, source, kernel[i, j, source], 1] for i, time in enumerate([0.1, 0.3]) for j, source in enumerate([0, 7])
    ]
    np.testing.assert_allclose(rows, expected, rtol=1e-4)
    assert [path.name for path in working_directory.iterdir()] == ["shape.ply"]
