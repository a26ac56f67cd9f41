"""Runs the benchmarks on the CPU, and can write their tables into docs/benchmarks.md."""

import argparse

from . import (
    accuracy,
    compiling,
    datasets,
    dense,
    distances,
    gaps,
    graphs,
    interfaces,
    learning,
    matching,
    refining,
    sampling,
    scans,
    scores,
    solids,
    spectral,
    vectors,
    walking,
)
from .measuring import format_table, load_libraries, write_table

# Each module maps table names to generator functions, which yield the header and then the rows.
MODULES = accuracy, solids, refining, walking, scans, spectral, dense, graphs, learning, distances, matching
MODULES += compiling, scores, sampling, datasets, interfaces, gaps, vectors
TABLES = {name: function for module in MODULES for name, function in module.TABLES.items()}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("tables", nargs="*", help=f"any of: {', '.join(TABLES)} (default: all)")
    parser.add_argument("--write", action="store_true", help="replace the tables of docs/benchmarks.md")
    arguments = parser.parse_args()
    if unknown_names := set(arguments.tables) - set(TABLES):
        parser.error(f"unknown table {min(unknown_names)!r}; --help lists the tables")

    load_libraries()
    for name in arguments.tables or TABLES:
        text = format_table(TABLES[name]())
        print(f"\n{name}\n\n{text}", flush=True)
        if arguments.write:
            write_table(name, text)


if __name__ == "__main__":
    main()
