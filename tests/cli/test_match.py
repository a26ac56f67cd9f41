"""The command `match` and its picture."""

import numpy as np
import pytest
import torch
from matplotlib.image import imread

import torchhk
from torchhk import io, plot, shapes
from torchhk.cli import main


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    """Run each test in a temporary directory with two poses, the second with its vertices in reverse order."""
    monkeypatch.chdir(tmp_path)
    points, faces = shapes.creature(5, 3, pose=1)
    io.write_ply("a.ply", *shapes.creature(5, 3))
    io.write_ply("b.ply", points.flip(0), 641 - faces)


def test_match_draws_a_picture_and_writes_the_map(capsys):
    assert main(["match", "a.ply", "b.ply", "-o", "map.npz"]) == 0
    with np.load("map.npz") as stored:
        assert (stored["targets"] == np.arange(642)[::-1]).mean() > 0.95
        assert f"score {stored['score']:.2f}" in capsys.readouterr().out
    assert imread("torchhk-match.png").std() > 0.1


def test_match_takes_landmarks_and_writes_text():
    assert main(["match", "a.ply", "b.ply", "--landmarks", "5:9", "20:621", "-o", "map.txt", "--plot", "map.png"]) == 0
    assert np.loadtxt("map.txt", int)[[5, 20]].tolist() == [9, 621]


def test_match_rejects_a_malformed_landmark(capsys):
    with pytest.raises(SystemExit):
        main(["match", "a.ply", "b.ply", "--landmarks", "5"])
    assert "two indices, as in 12:345, got '5'" in capsys.readouterr().err


def test_the_picture_of_a_rotated_copy_shows_the_same_image_twice():
    points, faces = shapes.creature(5, 2)
    rotated = points.roll(1, 1), faces
    result = torchhk.Correspondence(torch.arange(162), torch.eye(1), 1.0, 162)
    plot.save(plot.correspondence_figure(rotated, (points, faces), result), "rotated.png")
    plot.save(plot.correspondence_figure((points, faces), (points, faces), result), "original.png")
    assert np.abs(imread("rotated.png") - imread("original.png")).mean() < 1e-4
    with pytest.raises(ValueError, match="result maps 162 points, but m has 42"):
        plot.correspondence_figure(shapes.icosphere(1), rotated, result)
