"""The tests and the benchmark on a GPU, on generated shapes alone: `python -m benchmarks.gpu`."""
