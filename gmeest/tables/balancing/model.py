"""`TableGCE`: the table nearest a prior that meets given totals."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
from scipy import sparse

from gmeest._jit import Array
from gmeest.data.alignment import align_labels, to_builtin
from gmeest.data.frames import get_column, series_to_floats, to_frame
from gmeest.entropy.tables.balancing import (
    compute_information,
    solve_balancing,
    verify_totals,
)
from gmeest.entropy.tables.calibration import calibrate_prior, compute_mean_cell
from gmeest.entropy.tables.problem import BalancingProblem, Constraint
from gmeest.entropy.tables.program import CellBounds, ConflictError, Targets
from gmeest.errors import GMEError, InfeasibleError, validate_keywords, validate_names
from gmeest.tables.balancing.cells import is_selection_only, read_all_cells, read_cells
from gmeest.tables.balancing.constraint_labels import ConstraintLabels, build_conflict_error
from gmeest.tables.balancing.layout import Layout, read_table
from gmeest.tables.balancing.margins import read_margins, validate_overlaps
from gmeest.tables.balancing.results import FittedTotals, ScaledPrior, TableResults
from gmeest.tables.bounds import read_bounds, to_magnitude_bounds
from gmeest.tables.information import InformationSteps
from gmeest.tables.total import as_total, read_targets


class TableGCE:
    """Balance a table: the least cross entropy from a prior, under known totals.

    With exact margins this is RAS or iterative proportional fitting, and with negative cells GRAS. Cells
    keep their signs, and zeros stay zero.

    Parameters
    ----------
    prior : DataFrame, Series, ndarray, sparse matrix or TableResults
        The table to start from. A Series has a level of its index for each dimension.
    margins : list or dict, optional
        Series whose index names their dimensions, or `Total` of such. In a dict the keys are dimensions, as
        "index", "columns", names, numbers or tuples of those. Arrays are matched by position.
    totals : dict, optional
        Named totals over any cells, each a `Total`. A plain number is an exact grand total.
    fixed : DataFrame, Series, dict or array_like, optional
        The values of cells that are known, with NaN or nothing for the others.
    balanced : bool
        Make each account's row and column sums equal, as in a social accounting matrix.
    prior_sd : float, DataFrame or array_like, optional
        Each cell's standard deviation about the prior; zero fixes a cell. By default a cell's variance is
        proportional to its size, by a factor that is estimated where totals have errors.
    bounds : pair, optional
        The lower and upper bound of the cells: each None, a number, or numbers by cell as for ``fixed``.
    scale_prior : bool, optional
        Whether to scale the prior to the level of the totals first. By default it is scaled if the grand
        total is known. Otherwise totals that are over 10% from the prior's raise an error that asks for
        this option. False is the textbook GRAS.
    objective : {"flows", "column_coefficients"}
        Keep the cells near the prior's, or each column's shares, as Golan, Judge and Robinson do. The
        second needs the column totals.

    Examples
    --------
    >>> prior = pd.DataFrame([[40, 10], [20, 30]], ["farm", "mill"], ["home", "abroad"])
    >>> rows, columns = pd.Series({"farm": 60, "mill": 60}), pd.Series({"abroad": 60, "home": 60})
    >>> TableGCE(prior, margins=[rows, columns]).fit().table.round(1)
          home  abroad
    farm  42.6    17.4
    mill  17.4    42.6
    """

    def __init__(
        self,
        prior: Any,
        margins: Any = None,
        *,
        totals: Mapping[str, Any] | None = None,
        fixed: Any = None,
        balanced: bool = False,
        prior_sd: Any = None,
        bounds: Any = None,
        scale_prior: bool | None = None,
        objective: Literal["flows", "column_coefficients"] = "flows",
        **unknown: Any,
    ) -> None:
        validate_keywords(unknown, TableGCE.__init__)
        validate_names("objective", [objective], ("flows", "column_coefficients"))
        validate_names("value of balanced", [balanced], (False, True))
        validate_names("value of scale_prior", [scale_prior], (None, False, True))
        layout, cells, has_negative_cells = read_table(
            prior.table if isinstance(prior, TableResults) else prior
        )
        labelled_constraints = [
            *read_margins(layout, cells, margins),
            *([_build_account_balance(layout)] if balanced else []),
            *_read_totals(layout, {} if totals is None else totals),
        ]
        if not any(constraint.targets.is_known.any() for _, constraint in labelled_constraints):
            raise GMEError("TableGCE got no constraint. Give margins, totals or balanced=True.")
        constraint_labels = _deduplicate_names([labels for labels, _ in labelled_constraints])
        constraints = [constraint for _, constraint in labelled_constraints]

        for name, user_value in (("fixed", fixed), ("prior_sd", prior_sd)):
            if user_value is not None and is_selection_only(layout, user_value):
                raise GMEError(
                    f"{name} takes a number for each cell, as in {{cell: number}} or prior.where(mask), "
                    "and not only a choice of cells."
                )
        fixed_cells = read_cells(layout, {} if fixed is None else fixed, "fixed", must_exist=True)
        dispersion = None
        if objective == "column_coefficients":
            if prior_sd is not None:
                raise GMEError(
                    "objective='column_coefficients' sets the cells' variances, so it takes no prior_sd."
                )
            dispersion = _scale_columns(layout, cells, constraints, balanced)
            scale_prior = False
        elif prior_sd is not None:
            dispersion, fixed_cells = _read_prior_sd(layout, cells, prior_sd, fixed_cells)
        cell_bounds = None
        if bounds is not None:
            cell_bounds, fixed_cells = _read_cell_bounds(layout, cells, bounds, fixed_cells)
        cells[fixed_cells[0]] = 0.0
        self._scale_prior = None if scale_prior is None else bool(scale_prior)
        self._layout = layout
        self._constraint_labels = constraint_labels
        self.objective = objective
        self._problem = BalancingProblem(
            layout.grid, cells, has_negative_cells, constraints, *fixed_cells, dispersion, bounds=cell_bounds
        )

    @classmethod
    def from_long(
        cls, data: Any, value: Hashable, dims: Sequence[Hashable], margins: Any = None, **options: Any
    ) -> Self:
        """Balance a table that has a row for each cell. A cell with no row is zero, and stays so.

        Parameters
        ----------
        data : DataFrame
        value : str
            The column that holds the prior.
        dims : list of str
            The columns that label the cells.
        margins, **options
            As for `TableGCE`. ``fixed``, ``prior_sd``, each of ``bounds`` and a total's ``cells`` may also
            name a column, or be a Series with the data's index.

        Returns
        -------
        TableGCE

        Examples
        --------
        >>> data = pd.DataFrame({"age": ["young", "young", "old"], "sex": ["f", "m", "f"], "n": [1, 3, 2]})
        >>> ages = pd.Series({"young": 80, "old": 20}).rename_axis("age")
        >>> TableGCE.from_long(data, "n", ["age", "sex"], [ages]).fit().table.round(1).tolist()
        [20.0, 60.0, 20.0]
        """
        frame = to_frame(data)
        dims = [dims] if isinstance(dims, str) else list(dims)
        if not dims:
            raise GMEError("dims must name at least one column.")
        index = pd.MultiIndex.from_arrays([get_column(frame, name) for name in dims])

        def align_to_cells(user_value: Any, description: str) -> Any:
            if isinstance(user_value, str):
                user_value = get_column(frame, user_value)
            elif not isinstance(user_value, pd.Series) or set(user_value.index.names) == set(dims):
                return user_value
            if (
                user_value.index.nlevels != frame.index.nlevels
                or not user_value.index.isin(frame.index).all()
            ):
                return user_value
            values = series_to_floats(user_value, description)[
                align_labels(frame.index, user_value.index, description)
            ]
            return values == 1 if pd.api.types.is_bool_dtype(user_value) else values

        options |= {
            name: align_to_cells(options[name], name) for name in ("fixed", "prior_sd") if name in options
        }
        if isinstance(bounds := options.get("bounds"), tuple | list):
            options["bounds"] = [align_to_cells(side, "bounds") for side in bounds]
        if isinstance(totals := options.get("totals"), Mapping):
            options["totals"] = {
                name: replace(
                    total := as_total(user_value), cells=align_to_cells(total.cells, f"The total {name!r}")
                )
                for name, user_value in totals.items()
            }
        return cls(
            pd.Series(series_to_floats(get_column(frame, value), f"Column {value!r}"), index, name=value),
            margins,
            **options,
        )

    def fit(self, method: Literal["dual", "cvxpy"] = "dual", **unknown: Any) -> TableResults:
        """Estimate the table.

        Parameters
        ----------
        method : {"dual", "cvxpy"}
            cvxpy solves the program as it is stated, and is a slow, independent check.

        Returns
        -------
        TableResults

        Raises
        ------
        InfeasibleError
            If no table meets the totals. The message names those in conflict.
        """
        validate_keywords(unknown, TableGCE.fit)
        validate_names("method", [method], ("dual", "cvxpy"))
        problem = self._problem
        constraint_labels = self._constraint_labels
        validate_overlaps(self._layout, constraint_labels, problem.constraints)
        problem = calibrate_prior(problem, self._scale_prior)
        try:
            solution = solve_balancing(problem, method)
        except ConflictError as conflict:
            raise build_conflict_error(constraint_labels, problem, conflict.row_indices) from None
        fitted_totals = verify_totals(problem, solution, method)
        mean_cell_cv = None
        if self._problem.dispersion is None and problem.targets.is_noisy.any():
            mean_cell_cv = float(
                np.sqrt((problem.dispersion or 1.0) / problem.level / compute_mean_cell(problem))
            )
        return TableResults(
            self._layout,
            solution,
            FittedTotals.from_targets(constraint_labels, problem.raw_targets, fitted_totals),
            ScaledPrior(problem.prior, problem.level, len(problem.fixed_indices), mean_cell_cv),
            InformationSteps.from_refits(
                [labels.name for labels in constraint_labels], partial(compute_information, problem)
            ),
            objective=self.objective,
            method=method,
        )


def _deduplicate_names(constraint_labels: list[ConstraintLabels]) -> list[ConstraintLabels]:
    """Append a number to repeated constraint names, as when two sources give the same margin."""
    names = [labels.name for labels in constraint_labels]
    if len(set(names)) == len(names):
        return constraint_labels
    counts = pd.Series(names).groupby(names).cumcount()
    return [
        ConstraintLabels(f"{labels.name} ({k + 1})", labels.levels) if k else labels
        for labels, k in zip(constraint_labels, counts, strict=True)
    ]


def _read_totals(layout: Layout, totals: Mapping[str, Any]) -> list[tuple[ConstraintLabels, Constraint]]:
    if not isinstance(totals, Mapping):
        raise GMEError("totals must be a dict from names to totals, such as {'gdp': Total(940, cells=mask)}.")
    constraints = []
    for name, user_value in totals.items():
        total = as_total(user_value)
        description = f"The total {name!r}"
        targets = read_targets(total, description)
        if len(targets.values) != 1:
            raise GMEError(f"{description} must be one number. A set of totals belongs in margins.")
        if total.cells is None:
            constraint = Constraint(targets, ())
        else:
            cell_indices, weights = read_cells(
                layout, total.cells, f"totals[{name!r}].cells", keep_zeros=False
            )
            entries = (weights, cell_indices, [0, len(weights)])
            constraint = Constraint(targets, matrix=sparse.csr_array(entries, shape=(1, layout.grid.size)))
        constraints.append((ConstraintLabels(str(name), []), constraint))
    return constraints


def _read_accounts(layout: Layout) -> tuple[pd.Index, Array]:
    """Return the accounts of a square table, in row order, and each column's account index."""
    if len(layout.axes) != 2:
        raise GMEError(
            f"balanced=True needs a two-way table, and this one has {len(layout.axes)} dimensions."
        )
    rows, columns = layout.axes
    if layout.form == "long" and columns.isin(rows).any():
        rows = rows.append(columns[~columns.isin(rows)])
    else:
        align_labels(
            rows,
            columns,
            "With balanced=True the columns must be the same accounts as the rows. The column axis",
        )
    return rows, rows.get_indexer(columns)


def _build_account_balance(layout: Layout) -> tuple[ConstraintLabels, Constraint]:
    accounts, column_accounts = _read_accounts(layout)
    (row_count, column_count) = layout.grid.shape
    size = len(accounts)
    entries = (
        np.repeat([1.0, -1.0], [row_count, column_count]),
        (np.r_[np.arange(row_count), column_accounts], np.arange(row_count + column_count)),
    )
    matrix = sparse.csr_array(entries, shape=(size, row_count + column_count))
    return ConstraintLabels("balance", [accounts]), Constraint(
        Targets.from_exact(np.zeros(size)), None, matrix, acts_on_margins=True
    )


def _scale_columns(layout: Layout, cells: Array, constraints: list[Constraint], balanced: bool) -> Array:
    """Scale each column of the prior to its total, in place. Return rho: each cell's column total."""
    margins = {
        constraint.axes: constraint.targets.values
        for constraint in reversed(constraints)
        if constraint.matrix is None
    }
    totals = margins.get((1,))
    if totals is None and balanced and (0,) in margins:
        totals = np.append(margins[0,], np.nan)[np.minimum(_read_accounts(layout)[1], layout.grid.shape[0])]
    if len(layout.axes) != 2 or totals is None or np.isnan(totals).any():
        raise GMEError("objective='column_coefficients' needs a two-way table, and a total for every column.")
    column_sums = layout.grid.sum_margin(cells, (1,))
    if (has_opposite_sign := column_sums * totals < 0).any():
        label = to_builtin(layout.axes[1][has_opposite_sign.argmax()])
        raise GMEError(
            f"The column {label!r} has a total of the opposite sign to the "
            "prior's, so its coefficients cannot be kept. Use objective='flows'."
        )
    layout.grid.scale_cells(
        cells,
        (1,),
        np.divide(totals, column_sums, out=np.ones(len(column_sums)), where=column_sums * totals > 0),
    )
    return np.where(totals == 0, np.abs(totals).mean() or 1.0, np.abs(totals))[
        layout.grid.get_margin_codes((1,))
    ]


def _read_prior_sd(
    layout: Layout, cells: Array, prior_sd: Any, fixed_cells: tuple[Array, Array]
) -> tuple[Array, tuple[Array, Array]]:
    """Return rho, and ``fixed_cells`` extended by the cells whose standard deviation is zero."""
    sd = read_all_cells(layout, prior_sd, "prior_sd")
    is_free = cells != 0
    is_free[fixed_cells[0]] = False
    if len(invalid_indices := np.flatnonzero(is_free & ~((sd >= 0) & (sd < np.inf)))):
        cell = to_builtin(layout.get_cell_labels(invalid_indices[:1])[0])
        raise GMEError(
            f"prior_sd must be finite and not negative, but is {sd[invalid_indices[0]]} in {cell!r}."
        )
    zero_sd_indices = np.flatnonzero(is_free & (sd == 0))
    is_free[zero_sd_indices] = False
    dispersion = np.divide(sd, cells, out=np.ones(len(cells)), where=is_free)
    np.abs(np.multiply(dispersion, sd, out=dispersion, where=is_free), out=dispersion)
    return dispersion, (np.r_[fixed_cells[0], zero_sd_indices], np.r_[fixed_cells[1], cells[zero_sd_indices]])


def _read_cell_bounds(
    layout: Layout, cells: Array, bounds: Any, fixed_cells: tuple[Array, Array]
) -> tuple[CellBounds, tuple[Array, Array]]:
    """Return the free cells' bounds, and ``fixed_cells`` extended by the cells that are bounded to zero."""

    def describe_cell(index: int) -> str:
        return f"the cell {to_builtin(layout.get_cell_labels(np.array([index]))[0])!r}"

    def read_side(side: Any, description: str) -> Array:
        if is_selection_only(layout, side):
            raise GMEError(f"{description} takes a number, or one for each cell, and not a choice of cells.")
        # One number bounds the cells that may be nonzero, so that dense and sparse priors agree.
        values = read_all_cells(layout, side, description)
        return np.where(start == 0, np.nan, values) if np.isscalar(side) else values

    fixed_indices, fixed_values = fixed_cells
    start = cells.copy()
    start[fixed_indices] = fixed_values
    lower, upper = read_bounds(bounds, start, read_side, describe_cell)
    if (is_outside := (fixed_values < lower[fixed_indices]) | (fixed_values > upper[fixed_indices])).any():
        index = fixed_indices[is_outside.argmax()]
        raise InfeasibleError(
            f"bounds are ({lower[index]:g}, {upper[index]:g}) for {describe_cell(index)}, which is fixed at "
            f"{start[index]:g}."
        )
    start[fixed_indices] = 0.0
    zero_indices = np.flatnonzero(((start > 0) & (upper == 0)) | ((start < 0) & (lower == 0)))
    start[zero_indices] = 0.0
    fixed_cells = np.r_[fixed_indices, zero_indices], np.r_[fixed_values, np.zeros(len(zero_indices))]
    return to_magnitude_bounds(lower, upper, start), fixed_cells
