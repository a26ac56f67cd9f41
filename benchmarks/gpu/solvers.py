"""torchhk's sparse Cholesky factorisation against NVIDIA's cuDSS, on the shifted matrices of the eigensolver.

Neither solver uses iterative refinement.
"""

from functools import partial
from importlib.util import find_spec
from itertools import product

import torch

from torchhk import Manifold
from torchhk._linalg.cholesky import Resolvent
from torchhk._linalg.lanczos import RELATIVE_SHIFT
from torchhk._linalg.multifrontal import MultifrontalFactor, analyse_pattern
from torchhk._linalg.sparse import multiply_sparse, replace_csr_values

from ..measuring import measure_call
from .figures import generate_mesh, generate_scan
from .tables import TABLES

COLUMN_COUNTS = 1, 64
SHAPE_GENERATORS = {
    "mesh": lambda config: generate_mesh(config.scale_count(200_000)),
    "dense mesh": lambda config: generate_mesh(config.scale_count(1_000_000)),
    "scan": lambda config: (generate_scan(config.scale_count(200_000)),),
}


def measure_multifrontal(matrix, shifted, right_hand_sides):
    """Return the measurements of the analysis, the factorisation and the solve with each right-hand side."""
    rows, columns = matrix.pattern.rows.long(), matrix.pattern.columns.long()
    analysis = measure_call(lambda: analyse_pattern(matrix.hints.layout, rows, columns), 2)
    factorisation = measure_call(
        lambda: MultifrontalFactor(analysis.result, shifted.values().to(right_hand_sides[0]), matrix.size), 2
    )
    solves = [measure_call(lambda: factorisation.result.solve(block), 3) for block in right_hand_sides]
    return analysis, factorisation, *solves


def measure_cudss(matrix, shifted, right_hand_sides):
    """Return the same measurements as `measure_multifrontal`.

    A solver of nvmath-python is bound to one shape of right-hand side, which must be in column-major order.
    """
    from nvmath.sparse.advanced import DirectSolver, DirectSolverMatrixType, DirectSolverOptions

    options = DirectSolverOptions(sparse_system_type=DirectSolverMatrixType.SPD)
    solves = []
    for block in right_hand_sides:
        system = replace_csr_values(shifted, shifted.values().to(block))
        with DirectSolver(system, block.T.contiguous().T, options=options) as solver:
            analysis = measure_call(solver.plan)
            factorisation = measure_call(solver.factorize, 2)
            solves.append(measure_call(solver.solve, 3))
    return analysis, factorisation, *solves


SOLVERS = {"ours": measure_multifrontal, "cudss": measure_cudss}


def measure_solver(shape_name, solver_name, dtype, config):
    manifold = Manifold(*config.transfer_shape(*SHAPE_GENERATORS[shape_name](config)))
    matrix = manifold._inputs.discretisation.operator.matrix
    labels = f"{shape_name}, {matrix.size:,} rows", f"{solver_name}, {str(dtype).removeprefix('torch.')}"
    if solver_name == "cudss" and (config.device != "cuda" or not find_spec("nvmath")):
        yield *labels, "needs CUDA and nvmath-python", "", "", "", ""
        return
    shift = RELATIVE_SHIFT * matrix.hints.estimate_eigenvalue(128)
    shifted = matrix.build_affine(1 / shift, 1, torch.float64)
    generator = torch.Generator(config.device).manual_seed(0)
    block = torch.randn(matrix.size, max(COLUMN_COUNTS), generator=generator, device=config.device, dtype=dtype)
    runs = SOLVERS[solver_name](matrix, shifted, [block[:, :count].contiguous() for count in COLUMN_COUNTS])
    seconds = [run.seconds for run in runs]
    solution = runs[-1].result.double().contiguous()
    del runs  # frees the factor before the next factorisation
    # The error is estimated by solving for the residual in float64.
    errors = Resolvent(matrix).get_inverse(shift)(multiply_sparse(shifted, solution) - block)
    yield *labels, *seconds, float(errors.norm() / solution.norm())


TABLES["gpu_solvers"].jobs.update(
    {
        f"{shape_name} {solver_name} {dtype.itemsize * 8}": partial(measure_solver, shape_name, solver_name, dtype)
        for shape_name, solver_name, dtype in product(SHAPE_GENERATORS, SOLVERS, (torch.float64, torch.float32))
    }
)
