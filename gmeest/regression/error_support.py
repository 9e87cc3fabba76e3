"""Read the errors' support and prior: by rule or given, for all rows, for each, or for the moments."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from gmeest._jit import Array
from gmeest.base.error_support import get_column_names, is_row_wise
from gmeest.base.support_points import (
    build_even_points,
    read_common_support,
    read_floats,
    read_prior_weights,
    validate_point_count,
)
from gmeest.base.supports import read_supports
from gmeest.entropy.support import Support, get_unit_grid
from gmeest.errors import GMEError, validate_names
from gmeest.supports.error_support import ERROR_RULES


@dataclass(frozen=True)
class RowWiseErrors:
    """How row-wise supports and priors are read with each sample.

    Attributes
    ----------
    n_points : int
    common_support : Support or None
        None if the points vary by row.
    prior : ndarray or None
        The weights on row-wise points, if the rows share them.
    columns : tuple of str
        The columns of the data that hold the row-wise supports.
    are_points : bool
        Whether two numbers in a row are points, or else an interval.
    has_row_prior : bool or None
        Whether ``error_prior`` has weights for each row. None if a format 2 file does not show it.
    """

    n_points: int
    common_support: Support | None = None
    prior: Array | None = None
    columns: tuple[str, ...] = ()
    are_points: bool = False
    has_row_prior: bool | None = False

    @property
    def column_requests(self) -> dict[str, Any]:
        """The columns to read with the sample."""
        return {f"error_support column {name!r}": name for name in self.columns}

    def read_arrays(self, extras: Mapping[str, Array]) -> dict[str, Array]:
        """Return the fields of a `LinearSample` for the points and priors that vary by row."""
        has_row_prior = "error_prior" in extras
        if self.has_row_prior not in (None, has_row_prior):
            raise GMEError(
                "error_prior must have a row of weights for each row in every sample of a chain, or in none."
            )
        if self.common_support is not None and not has_row_prior:
            return {}
        weights = (
            read_prior_weights(extras["error_prior"], "error_prior", ndim=2) if has_row_prior else self.prior
        )
        weight_count = self.n_points if weights is None else weights.shape[-1]
        points = (
            self._read_points(extras, weight_count)
            if self.common_support is None
            else self.common_support.points[0]
        )
        if weights is None:
            weights = np.full(points.shape[1], 1 / points.shape[1])
        if weights.shape[-1] != points.shape[1]:
            raise GMEError(
                f"error_support has {points.shape[1]} points, but error_prior has {weight_count} weights."
            )
        _validate_variance(Support(points[None], np.atleast_2d(weights)[None]))
        if self.common_support is not None:
            return {"error_prior": weights[None]}
        return {
            "error_points": points[None],
            "error_prior": np.broadcast_to(weights, points.shape)[None].copy(),
        }

    def _read_points(self, extras: Mapping[str, Array], point_count: int) -> Array:
        keys = ["error_support"] if "error_support" in extras else list(self.column_requests)
        if not keys:
            raise GMEError("The error support was given row by row, so these rows need an error_support too.")
        points = np.column_stack([extras[key] for key in keys])
        if points.shape[1] == 1:
            points = np.hstack([-points, points])
        if points.shape[1] == 2 and not self.are_points:
            return build_even_points(points, point_count, "error support of each row")
        if not np.ptp(points, axis=1).all():
            raise GMEError("The error support of some rows has no width.")
        return points


def read_errors(
    support: Any, prior: Any, n_points: int, row_count: int
) -> tuple[str | None, RowWiseErrors, dict[str, Any]]:
    """Return, for the data form, the rule, how to read the errors, and the row-wise options to read."""
    n_points = validate_point_count("n_error_points", n_points)
    row_options = {}
    has_row_prior = isinstance(prior, pd.DataFrame) or (
        prior is not None and read_floats(prior, "error_prior").ndim == 2
    )
    if has_row_prior:
        row_options["error_prior"] = prior
        n_points = np.shape(prior)[1]
        prior = None
    rule = support if isinstance(support, str) else None
    if support is None or rule == "auto":
        rule = "automatic"
    if rule == "automatic" and has_row_prior:
        weights = read_floats(row_options["error_prior"], "error_prior")
        if (np.abs(weights @ get_unit_grid(n_points)) > 1e-9 * weights.sum(axis=1)).any():
            raise GMEError(
                "error_prior gives some rows' errors a mean other than zero, as a fraction of their support. "
                "An automatic support is too wide for that to mean anything: give error_support."
            )
    if rule in ERROR_RULES:
        return (
            rule,
            RowWiseErrors(n_points, _build_unit_support(rule, prior, n_points), has_row_prior=has_row_prior),
            row_options,
        )
    columns = get_column_names(support)
    if not columns and not is_row_wise(support, row_count):
        return (
            None,
            RowWiseErrors(
                n_points, _read_error_support(support, prior, n_points), has_row_prior=has_row_prior
            ),
            row_options,
        )
    if not columns:
        row_options["error_support"] = support
    shared_weights = None if prior is None else read_prior_weights(prior, "error_prior")
    return (
        None,
        RowWiseErrors(
            n_points, None, shared_weights, columns, isinstance(support, pd.DataFrame), has_row_prior
        ),
        row_options,
    )


def _read_error_support(support: Any, prior: Any, n_points: int) -> Support:
    errors = read_common_support(support, prior, n_points, False, "error support", 1)
    if prior is not None:
        _validate_variance(errors)
    return errors


def _build_unit_support(rule: str, prior: Any, n_points: int) -> Support:
    """Return a support that covers [-1, 1], for a rule to scale.

    An automatic one is centered on the prior's mean, or its width would move the intercept.
    """
    errors = _read_error_support(None, prior, n_points)
    if prior is None or rule != "automatic" or not errors.center.any():
        return errors
    half_width = np.minimum(errors.upper - errors.center, errors.center - errors.lower)
    return Support(errors.offsets / half_width[..., None], errors.weights)


def read_moment_errors(
    support: Any, prior: Any, n_points: int, names: Sequence[str]
) -> tuple[str | None, Support, str]:
    """Return, for the moment form, the rule, the errors' support, and `LinearEstimator.form`."""
    if support is None or isinstance(support, str):
        rule = support or "automatic"
        validate_names("error_support rule for form='moment':", [rule], ERROR_RULES)
        return (
            rule,
            _build_unit_support(rule, prior, validate_point_count("n_error_points", n_points)),
            "orthogonal",
        )
    labels = list(support.index) if isinstance(support, pd.DataFrame) else []
    is_orthogonal = bool(labels) and labels == list_orthogonal_labels(len(labels)) and labels != list(names)
    spec = read_supports(labels if is_orthogonal else names, support, prior, None, n_points, "error_")
    if spec.is_automatic.any() or np.ptp(spec.point_counts):
        raise GMEError("In the moment form, error_support must give every moment the same number of points.")
    errors = spec.support
    if (errors.points == errors.points[:, :1]).all() and (errors.weights == errors.weights[:, :1]).all():
        errors = errors.select([0])
    _validate_variance(errors)
    return None, errors, "orthogonal" if is_orthogonal else "cross"


def list_orthogonal_labels(moment_count: int) -> list[str]:
    """Return the names of the default moments."""
    return [f"Q{number}" for number in range(1, moment_count + 1)]


def _validate_variance(errors: Support) -> None:
    if not errors.variance.all():
        raise GMEError("error_prior must put weight on at least two different points.")
