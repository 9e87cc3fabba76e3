"""Solve any table program through its dual, with A as a dense or a sparse matrix."""

from dataclasses import replace
from functools import partial

import numpy as np

from gmeest._jit import Array
from gmeest.entropy.tables.feasibility import check_certificate, check_feasible
from gmeest.entropy.tables.forced_zeros import find_forced_in_program, remove_forced_zeros
from gmeest.entropy.tables.matrix_cells import MatrixCells, build_cells
from gmeest.entropy.tables.newton import (
    MAX_STALLED_STEPS,
    MAX_STEPS,
    DualState,
)
from gmeest.entropy.tables.program import TableProgram, TableSolution
from gmeest.errors import ConvergenceError

_INITIAL_TIMEOUT_SECONDS = 2.0
_MAX_PROMPT_LP_CELLS = 5000  # up to here the linear program is quick, and it names the fewest totals


def solve_dual(program: TableProgram) -> TableSolution:
    """Solve a program, or raise `ConflictError` if no cells meet its totals."""
    solution = maximize_program(program)

    def solve_without(cells: Array) -> TableSolution:
        prior = program.prior.copy()
        prior[cells] = 0.0
        return solve_dual(replace(program, prior=prior))

    return remove_forced_zeros(solution, partial(find_forced_in_program, program, solution), solve_without)


def maximize_program(program: TableProgram, stalled_state: DualState | None = None) -> TableSolution:
    """Maximise the dual from the prior, or from the state in which another representation stalled."""
    cells = build_cells(program)
    state = DualState.from_prior(cells, program.targets)  # may find more zeros than a factored representation
    if stalled_state is not None:
        state.multipliers = stalled_state.multipliers
        state.steps = stalled_state.steps
        cells.apply_step(state.multipliers)
    return finish_iteration(program, cells, state, stalled_state is not None)


def finish_iteration(
    program: TableProgram, cells: MatrixCells, state: DualState, is_stalled: bool = False
) -> TableSolution:
    """Iterate to convergence, checking feasibility on a stall.

    The solution lists only the zeros that zero targets force.
    """
    if is_stalled or not state.maximize_dual(cells, MAX_STALLED_STEPS):
        if len(program.prior) > _MAX_PROMPT_LP_CELLS:
            check_certificate(program, state.multipliers + state.infinite_multipliers)
        # A slow search for a conflict should not hold up a problem that only needs more steps.
        residuals, scales, _ = state.compute_residuals(cells)
        check_feasibility = partial(check_feasible, program, cells.magnitudes, np.abs(residuals) / scales)
        is_feasible = (
            check_feasibility(timeout=_INITIAL_TIMEOUT_SECONDS)
            or state.maximize_dual(cells, MAX_STALLED_STEPS)
            or check_feasibility()
        )
        if not state.maximize_dual(cells, MAX_STEPS if is_feasible else 2 * MAX_STALLED_STEPS):
            residuals, scales, _ = state.compute_residuals(cells)
            raise ConvergenceError(
                f"The solver stopped at a relative residual of {np.abs(residuals / scales).max():.1e}. The "
                "totals may be nearly infeasible: give the less certain ones an error, as in Total(sd=...)."
            )
    forced_indices = np.flatnonzero((cells.sign == 0) & (cells.prior != 0))
    return TableSolution(
        cells.compute_cells(),
        state.multipliers + state.infinite_multipliers,
        forced_indices,
        state.steps,
        cells.compute_bound_multipliers(),
    )
