"""Breaks a copy of the package in one way at a time, and shows that a test fails: `python tests/mutations [NAME...]`.

Each `*_mutations.py` maps names to mutations: a source file, the text to replace, its replacement, and a `-k`
expression for the tests of which one must then fail.
"""

import os
import runpy
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
# The tests assert, and the package's own checks raise or warn. Any other exception means that a mutation is invalid.
FAILURE_TYPES = b"AssertionError", b"RuntimeError", b"UserWarning:"


def load_mutations():
    tables = (runpy.run_path(str(path))["MUTATIONS"] for path in sorted(Path(__file__).parent.glob("*_mutations.py")))
    return {name: mutation for table in tables for name, mutation in table.items()}


def find_test_files(keyword):
    """Return the test files that mention the first word of `keyword`, so that pytest need not import the others."""
    paths = sorted(ROOT.glob("tests/**/test_*.py"))
    return [path.relative_to(ROOT) for path in paths if keyword.split()[0] in path.name + path.read_text("utf-8")]


def is_caught(source_path, old_text, new_text, keyword):
    with tempfile.TemporaryDirectory() as directory:
        for name in ("torchhk", "tests", "benchmarks"):
            shutil.copytree(ROOT / name, Path(directory, name), ignore=shutil.ignore_patterns("__pycache__"))
        shutil.copy(ROOT / "pyproject.toml", directory)
        path = Path(directory, "torchhk", source_path)
        path.write_text(path.read_text("utf-8").replace(old_text, new_text), "utf-8")
        command = [sys.executable, "-m", "pytest", "-x", "-q", "-m", "", "-k", keyword, *find_test_files(keyword)]
        environment = os.environ | {"PYTHONPATH": directory}
        process = subprocess.run(command, cwd=directory, env=environment, capture_output=True)
        return process.returncode == 1 and any(name in process.stdout for name in FAILURE_TYPES)


if __name__ == "__main__":
    mutations, missed_count = load_mutations(), 0
    for name in sys.argv[1:] or mutations:
        caught = is_caught(*mutations[name])
        missed_count += not caught
        print(f"{'caught' if caught else 'MISSED':8}{name}", flush=True)
    sys.exit(missed_count > 0)
