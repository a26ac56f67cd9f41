"""The program that compiles one function to a shared library with AOTInductor, for `compiler.compile_function`.

It runs in a process of its own, because tracing changes torch's global state for all threads, and because the library
must not depend on the caller's torch settings.

Usage: `python -m torchhk._util.aot_build LIBRARY_PATH`, with the pickled function and its arguments on standard input.
"""

import gc
import os
import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .compiler import BACKEND_FAILURE_STATUS, INDUCTOR_OPTIONS, create_example, summarise_error
from .nested import flatten_tensors, replace_tensors

AOT_OPTIONS = {
    "cpp.dynamic_threads": True,  # one library serves any value of torch.get_num_threads()
    "aot_inductor.precompile_headers": False,  # which pays only over several builds
}


class FlatModule(torch.nn.Module):
    """Calls `function` with other tensors in the structure of `arguments`, and returns the tensors of its result."""

    def __init__(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        super().__init__()
        self.call_function = lambda tensors: function(*replace_tensors(arguments, tensors))

    def forward(self, tensors: list[Tensor]) -> list[Tensor]:
        return flatten_tensors(self.call_function(tensors))


def main() -> int:
    """Return the exit status. An error in tracing is a fault of the function, and ends the program with a traceback."""
    library_path = Path(sys.argv[1])
    function, arguments = pickle.load(sys.stdin.buffer)
    examples = [create_example(tensor, torch.device("cpu")) for tensor in flatten_tensors(arguments)]
    dynamic_shapes = [{0: torch.export.Dim.DYNAMIC} if example.ndim else None for example in examples]
    with torch.no_grad():
        program = torch.export.export(FlatModule(function, arguments), (examples,), dynamic_shapes=(dynamic_shapes,))
        try:
            built_path = torch._inductor.aot_compile(
                program.module(), (examples,), options=INDUCTOR_OPTIONS | AOT_OPTIONS
            )
        except Exception as error:  # no one class covers a faulty C++ compiler, a missing header and a full disk
            print(summarise_error(error))
            return BACKEND_FAILURE_STATUS
    Path(str(built_path)).replace(library_path)
    return 0


if __name__ == "__main__":
    gc.disable()  # the compiler creates millions of objects, and nearly all of them live until the end
    status = main()
    sys.stdout.flush()
    os._exit(status)  # freeing those objects would take seconds
