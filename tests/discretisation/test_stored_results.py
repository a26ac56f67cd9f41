"""The result files and the checkpoints of earlier releases keep their meaning."""

import numpy as np
import pytest
import torch
from stored import write_results as fixtures

CHECKPOINTS = [(name, commit) for commit, (_, names) in fixtures.RELEASES.items() for name in names]


@pytest.mark.parametrize("name", fixtures.COMMANDS)
def test_a_command_writes_the_arrays_of_its_format_version(name, tmp_path):
    fixtures.run_command(name, tmp_path / "result.npz")
    with np.load(fixtures.DIRECTORY / f"{name}.npz") as stored, np.load(tmp_path / "result.npz") as written:
        assert set(stored) == set(written)
        for key, expected in stored.items():
            assert (written[key].shape, written[key].dtype) == (expected.shape, expected.dtype)
            if expected.dtype.kind == "f":  # absolute values, since the sign of a coordinate is a convention
                np.testing.assert_allclose(abs(written[key]), abs(expected), atol=1e-3 * abs(expected).max())
            else:
                np.testing.assert_array_equal(written[key], expected)


@pytest.mark.parametrize(("name", "commit"), CHECKPOINTS)
def test_a_checkpoint_keeps_its_output(name, commit):
    with np.load(fixtures.DIRECTORY / "checkpoints" / f"{name}-{commit}.npz") as arrays:
        state_dict = {key: torch.from_numpy(array) for key, array in arrays.items()}
    expected = state_dict.pop("output")
    layer = fixtures.LAYERS[name]().double().eval()
    tolerance = 1e-3 * float(expected.abs().max())
    assert (fixtures.apply_layer(layer) - expected).abs().max() > 10 * tolerance
    layer.load_state_dict(state_dict)
    torch.testing.assert_close(fixtures.apply_layer(layer), expected, rtol=0, atol=tolerance)
