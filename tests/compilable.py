"""Functions for the tests of the compiler, whose subprocess imports this module."""

import torch


def scale_rows(factor, table, indices, offsets):
    return {"rows": [factor * table[indices, 0] + offsets], "indices": indices}


def fail_eagerly(values):
    raise ZeroDivisionError("a fault in the function")


def fail_in_tracing(values):
    if torch.compiler.is_compiling():
        raise ZeroDivisionError("a fault in the compiled branch")
    return values
