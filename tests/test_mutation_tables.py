"""The mutations still refer to existing source text and to existing tests."""

import runpy
from pathlib import Path

RUNNER = runpy.run_path(str(Path(__file__).parent / "mutations" / "__main__.py"))


def test_every_mutation_applies():
    stale_names = []
    for name, (source_path, old_text, _, keyword) in RUNNER["load_mutations"]().items():
        path = RUNNER["ROOT"] / "torchhk" / source_path
        if not (path.exists() and old_text in path.read_text("utf-8") and RUNNER["find_test_files"](keyword)):
            stale_names.append(name)
    assert stale_names == []
