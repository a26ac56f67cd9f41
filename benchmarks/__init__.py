"""Error, time and peak memory of torchhk beside its peers. Run `python -m benchmarks --help`."""
