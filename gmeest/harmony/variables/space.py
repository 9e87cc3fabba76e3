"""The map between the data's units and the unit box on which the gains are defined."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gmeest._jit import Array
from gmeest._lazy import cached_property
from gmeest.errors import GMEError
from gmeest.harmony.kernels import CONTINUOUS, TWO_VALUED, curves
from gmeest.harmony.kernels.support import build_support_table
from gmeest.harmony.variables import identities
from gmeest.harmony.variables.scales import Scale, restore_tail, stretch_tail

UNBOUNDED = np.array([[-np.inf], [np.inf]])


def validate_user_bounds(names: tuple[Any, ...], values: Array, user_bounds: Array) -> None:
    """Raise `GMEError` if a value lies outside ``user_bounds``, of shape (2, variables)."""
    if (is_outside := (values < user_bounds[0]) | (values > user_bounds[1])).any():
        row, i = np.argwhere(is_outside)[0]
        raise GMEError(
            f"{names[i]!r} = {values[row, i]:g} is outside the bounds passed in bounds, "
            f"({user_bounds[0, i]:g}, {user_bounds[1, i]:g})."
        )


@dataclass(frozen=True)
class Space:
    """The map from a variable x to its coordinate r = (t - box[0]) / (box[1] - box[0]), with t = scale(x).

    Every array has one column for each variable. Those with two rows hold the lower and the upper end.

    Attributes
    ----------
    names
        Variable names, with one dummy for each level of a category.
    groups
        CONTINUOUS, TWO_VALUED, or the index of the variable's dummy set.
    scales
        The scale of each nonlinear variable, by column index.
    box
        The values of t that map to 0 and 1. They are equal for a constant.
    is_boxed
        Whether the density is truncated at the box. Otherwise the box only sets the units.
    bounds, user_bounds, observed_range
        In the data's units: the support, the bounds that the user passed, and the range of the data. The
        first two may be infinite.
    censoring_limits
        The t beyond which a variable equals its bound. Infinite where there is no boundary mass.
    is_integer
        Which variables are drawn as integers.
    boundary_masses
        The fraction of the data on each bound.
    snap_distances
        The distance scale of `snap_to_bounds` for a truncated variable with a boundary mass; otherwise zero.
        Only beliefs saved in format 2 have such variables.
    lognormal_params
        For a linked variable, its mean minus the nearer bound and its standard deviation; otherwise zero. See
        `kernels.lognormal`.
    tail_stretch
        For a nonlinear variable, three rows: the start and the end in x of a tail segment, and the fraction
        by which it is lengthened to match the data's standard deviation. Otherwise zero.
    identities, identity_tolerances
        See `gmeest.harmony.variables.identities`.
    """

    names: tuple[Any, ...]
    groups: Array
    scales: dict[int, Scale]
    box: Array
    is_boxed: bool
    bounds: Array
    user_bounds: Array
    observed_range: Array
    censoring_limits: Array
    is_integer: Array
    boundary_masses: Array
    snap_distances: Array
    lognormal_params: Array
    tail_stretch: Array
    identities: Array
    identity_tolerances: Array

    @classmethod
    def from_box(
        cls, names: tuple[Any, ...], box: Array, user_bounds: Array, groups: Array | None = None
    ) -> "Space":
        """Return a space of linear variables, continuous by default, that is truncated at ``box``."""
        variable_count = len(names)
        return cls(
            names,
            np.full(variable_count, CONTINUOUS) if groups is None else groups,
            scales={},
            box=box,
            is_boxed=True,
            bounds=box,
            user_bounds=user_bounds,
            observed_range=box,
            censoring_limits=UNBOUNDED.repeat(variable_count, axis=1),
            is_integer=np.zeros(variable_count, dtype=bool),
            boundary_masses=np.zeros((2, variable_count)),
            snap_distances=np.zeros((2, variable_count)),
            lognormal_params=np.zeros((2, variable_count)),
            tail_stretch=np.zeros((3, variable_count)),
            identities=np.zeros((0, variable_count + 1)),
            identity_tolerances=np.zeros(0),
        )

    @cached_property
    def is_varying(self) -> Array:
        return self.box[0] < self.box[1]

    @cached_property
    def is_continuous(self) -> Array:
        """Mask of the continuous variables that are not constant."""
        return self.is_varying & (self.groups == CONTINUOUS)

    @cached_property
    def is_linear(self) -> Array:
        """Mask of the variables that are modelled in the data's units."""
        return np.array([i not in self.scales for i in range(len(self.names))])

    @cached_property
    def is_linked(self) -> Array:
        """Mask of the linear variables whose draws `kernels.lognormal` maps to their supports."""
        return self.lognormal_params[1] > 0

    @cached_property
    def width(self) -> Array:
        return np.where(self.is_varying, self.box[1] - self.box[0], 1.0)

    @cached_property
    def range_width(self) -> Array:
        """The width of the observed range in the data's units, and 1 for a constant."""
        return np.where(
            self.observed_range[0] < self.observed_range[1],
            self.observed_range[1] - self.observed_range[0],
            1.0,
        )

    @cached_property
    def dummy_sets(self) -> list[Array]:
        """The column indices of each dummy set."""
        return [np.flatnonzero(self.groups == group) for group in sorted(set(self.groups[self.groups >= 0]))]

    @cached_property
    def truncation_bounds(self) -> Array:
        """The support of each coordinate, of shape (2, variables).

        A coordinate is unbounded if a scale, a link or an identity with dummies enforces its bounds.
        """
        box_bounds = np.array([np.zeros(len(self.names)), self.is_varying])
        if self.is_boxed:
            return box_bounds
        members = (self.identities[:, :-1] != 0) & self.is_continuous
        is_truncated = self.is_linear & ~self.is_linked & ~members[members.sum(axis=1) == 1].any(axis=0)
        return np.where(
            self.is_continuous, np.where(is_truncated, self.map_to_box(self.bounds), UNBOUNDED), box_bounds
        )

    @property
    def kinds(self) -> list[str]:
        """The label of each variable's kind, as `Beliefs.kinds` shows it."""
        kinds = np.where(self.groups == TWO_VALUED, "two values", "category").astype(object)
        for i in np.flatnonzero(self.groups == CONTINUOUS).tolist():
            scale = self.scales[i].name if i in self.scales else "linear"
            kinds[i] = (
                "constant" if not self.is_varying[i] else f"count, {scale}" if self.is_integer[i] else scale
            )
        return kinds.tolist()

    def drop_tail_stretch(self) -> "Space":
        """Return the space without tail stretches, on which the data's moments are computed."""
        return (
            replace(self, tail_stretch=np.zeros_like(self.tail_stretch)) if self.tail_stretch.any() else self
        )

    def map_to_box(self, scaled_values: Array) -> Array:
        """Return the coordinates of values that are already on their scales."""
        return (scaled_values - self.box[0]) / self.width

    def to_unit(self, values: Array) -> Array:
        """Return the coordinates of (..., variables) values. A censored value maps to its censoring limit."""
        coordinates = self.map_to_box(np.asarray(values, dtype=float))
        for i in self.scales:
            coordinates[..., i] = self.column_to_unit(i, values[..., i])
        return coordinates * self.is_varying

    def column_to_unit(self, i: int, x: Array) -> Array:
        """Return the coordinates of values of the nonlinear variable ``i``."""
        is_inside = (self.bounds[0, i] <= x) & (x <= self.bounds[1, i])
        t = self.scales[i].transform(restore_tail(x, *self.tail_stretch[:, i]))
        return (
            np.where(is_inside, np.clip(t, *self.censoring_limits[:, i]), t) - self.box[0, i]
        ) / self.width[i]

    def column_from_unit(self, i: int, coordinates: Array) -> Array:
        """Return the values of variable ``i`` at its coordinates. A linear count is not rounded."""
        x = self.box[0, i] + coordinates * (self.box[1, i] - self.box[0, i])
        t = x
        if i in self.scales:
            x = stretch_tail(self.scales[i].invert(t), *self.tail_stretch[:, i])
            x = np.where(
                t <= self.censoring_limits[0, i],
                -np.inf,
                np.where(t >= self.censoring_limits[1, i], np.inf, x),
            )
            x = np.round(x) + 0.0 if self.is_integer[i] else x
        else:
            x = np.where(coordinates == 1.0, self.box[1, i], x)
        # A rounding error must not move a draw off its boundary mass.
        for bound in self.bounds[self.boundary_masses[:, i] > 0, i]:
            x = np.where(np.abs(x - bound) < 1e-13 * self.range_width[i], bound, x)
        return np.clip(x, *self.bounds[:, i])

    def from_unit(self, coordinates: Array) -> Array:
        """Apply `column_from_unit` to coordinates of shape (..., variables)."""
        values = np.where(
            coordinates == 1.0, self.box[1], self.box[0] + coordinates * (self.box[1] - self.box[0])
        )
        for i in self.scales:
            values[..., i] = self.column_from_unit(i, coordinates[..., i])
        return np.clip(values, *self.bounds, out=values)

    def tabulate_curve(self, i: int) -> Array:
        """Tabulate the map from variable ``i``'s coordinate to its value; see `kernels.curves`."""
        return curves.accumulate_curve(self.column_from_unit(i, curves.MIDPOINTS))

    @cached_property
    def curve_table(self) -> tuple[Array, Array]:
        """Each variable's row index in the table of curves (-1 if it is linear), and that table."""
        curve_indices = np.full(len(self.names), -1)
        curve_indices[list(self.scales)] = np.arange(len(self.scales))
        return curve_indices, np.array([self.tabulate_curve(i) for i in self.scales]).reshape(
            -1, curves.CELL_COUNT + 1
        )

    def get_curve(self, i: int) -> Array:
        """Return variable ``i``'s row of `curve_table`."""
        curve_indices, table = self.curve_table
        return table[curve_indices[i]]

    @cached_property
    def linked_order(self) -> tuple[Array, Array]:
        """The linked variables, nearest to a bound first, and the std that is negligible beside that bound.

        The last member of an identity is derived from the others, so it is the one with the most slack.
        """
        linked = np.flatnonzero(self.is_linked)
        linked = linked[np.argsort(np.abs(self.lognormal_params[0, linked]), kind="stable")]
        distance, std = np.abs(self.lognormal_params[:, linked]) / self.width[linked]
        return linked, 0.15 * distance / np.maximum(std / distance, 1.0) ** 2

    @cached_property
    def supports(self) -> Array:
        """The table of `kernels.support` in coordinates, in which only linked variables have bounds."""
        offset, std = np.where(self.is_linked, self.lognormal_params / self.width, [[0.0], [1.0]])
        bounds = np.where(self.is_linked, self.map_to_box(self.bounds), UNBOUNDED)
        mean = offset + np.where(self.is_linked, np.where(offset > 0, *bounds), 0.0)
        return build_support_table(
            bounds, mean, std, self.boundary_masses * self.is_linked, self.is_integer / self.width
        )

    @cached_property
    def needs_discretization(self) -> bool:
        """Whether `discretize_draws` changes any value."""
        return bool(
            (self.is_integer & self.is_linear).any() or self.snap_distances.any() or len(self.identities)
        )

    def discretize_draws(
        self,
        points: Array,
        is_free: Array,
        rng: np.random.Generator | None,
        snap_distances: Array | None = None,
    ) -> None:
        """Impose boundary masses, integers and identities on the free cells of ``points``, in place.

        ``points`` has shape (rows, draws, variables). Linear variables move by mean-zero random steps, or
        without ``rng`` are only rounded. ``snap_distances``, of shape (rows, 2, variables), overrides the
        space's own.
        """
        for i in np.flatnonzero(
            (self.is_integer | self.snap_distances.any(axis=0)) & self.is_linear & is_free.any(axis=0)
        ):
            x = points[is_free[:, i], :, i]
            if rng is not None:
                distances = (
                    self.snap_distances[None, :, i]
                    if snap_distances is None
                    else snap_distances[is_free[:, i], :, i]
                )
                x = snap_to_bounds(x, self.bounds[:, i], distances, rng)
                if self.is_integer[i]:
                    x = np.floor(x + rng.random(x.shape))
                x = np.clip(x, *self.bounds[:, i])
            points[is_free[:, i], :, i] = np.round(x) + 0.0 if self.is_integer[i] else x
        self.restore_identities(points, is_free, self.is_integer)

    def restore_identities(self, points: Array, is_free: Array, is_integer: Array) -> None:
        is_free = is_free & self.is_continuous
        limits = (self.bounds, self.user_bounds)
        identities.restore_identities(
            self.identities, self.identity_tolerances, points, is_free, is_integer, *limits, self.width
        )

    def is_outside_range(self, values: Array) -> Array:
        return (values < self.observed_range[0]) | (values > self.observed_range[1])

    def is_new_level(self, values: Array) -> Array:
        """Return the mask of the discrete variables' values that are neither of their two observed ones."""
        return (
            (self.groups != CONTINUOUS)
            & (values != self.bounds[0])
            & (values != self.bounds[1])
            & ~np.isnan(values)
        )

    def validate_values(self, values: Array) -> None:
        """Raise `GMEError` for a known value on which the density cannot be conditioned."""
        if self.is_continuous.all() and not self.is_outside_range(values).any():
            return
        validate_user_bounds(self.names, values, self.user_bounds)
        checks = [
            (np.isinf(values), "is not finite"),
            (
                self.is_new_level(values) & (self.groups >= 0),
                "is neither 0 nor 1, but is a dummy of a category",
            ),
            (
                np.abs(values - self.observed_range[0]) > self._max_distance,
                "is outside the observed range {} by over a billion times its width",
            ),
        ]
        for is_invalid, reason in checks:
            if is_invalid.any():
                row, i = np.argwhere(is_invalid)[0]
                range_text = "({:g}, {:g})".format(*self.observed_range[:, i])
                raise GMEError(f"{self.names[i]!r} = {values[row, i]:g} {reason.format(range_text)}.")
        for members in self.dummy_sets:
            total = values[:, members].sum(axis=1)
            if (total == 0).any() or (np.nansum(values[:, members], axis=1) > 1).any():
                raise GMEError(
                    f"Exactly one of {[self.names[i] for i in members]} must be 1, as in every training row. "
                    "If they are not one category, set their kinds to 'count'."
                )

    @cached_property
    def _max_distance(self) -> Array:
        width = self.observed_range[1] - self.observed_range[0]
        return np.where(width > 0, 1e9 * width, np.inf)

    @cached_property
    def unit_identities(self) -> Array:
        """The identities in terms of the coordinates."""
        slopes = self.identities[:, :-1]
        constants = self.identities[:, -1]
        return np.column_stack([slopes * self.width, constants - slopes @ self.box[0]])

    @cached_property
    def dummy_constraints(self) -> Array:
        """The rows of `unit_identities` that involve only dummies."""
        return self.unit_identities[~self.identities[:, :-1][:, self.is_continuous].any(axis=1)]

    def compute_limits(self, values: Array, truncation_bounds: Array | None = None) -> tuple[Array, Array]:
        """Return the lower and upper limit of each coordinate in each row. They are equal if it is known."""
        self.validate_values(values)
        coordinates = self.to_unit(values)
        is_missing = np.isnan(values)
        truncation_bounds = self.truncation_bounds if truncation_bounds is None else truncation_bounds
        lower = np.where(is_missing, truncation_bounds[0], coordinates)
        upper = np.where(is_missing, truncation_bounds[1], coordinates)
        # A censored value only places its coordinate beyond the censoring limit.
        if self.scales:
            censoring_limits = self.map_to_box(self.censoring_limits)
            lower = np.where(
                (coordinates == censoring_limits[0]) & (values >= self.bounds[0]),
                self.truncation_bounds[0],
                lower,
            )
            upper = np.where(
                (coordinates == censoring_limits[1]) & (values <= self.bounds[1]),
                self.truncation_bounds[1],
                upper,
            )
        identities.propagate_constraints(self.dummy_constraints, lower, upper)
        identities.release_limits(
            self.unit_identities, lower, upper, is_missing & self.is_continuous & (not self.is_boxed)
        )
        for members in self.dummy_sets:
            low = lower[:, members]
            high = upper[:, members]
            high = np.where(low.sum(axis=1, keepdims=True) == 1, low, high)
            lower[:, members] = np.where(high.sum(axis=1, keepdims=True) == 1, high, low)
            upper[:, members] = high
        return lower, upper

    def compute_normal_limits(self, values: Array) -> tuple[Array, Array]:
        """Return `compute_limits` with every missing value unbounded, as under a normal distribution."""
        lower, upper = self.compute_limits(values)
        is_missing = np.isnan(values) & (lower < upper)
        return np.where(is_missing, -np.inf, lower), np.where(is_missing, np.inf, upper)

    def compute_completion_limits(self, values: Array) -> tuple[Array, Array]:
        """Return `compute_limits` for a completion, which avoids a box's margins, where there are no data."""
        if not self.is_boxed:
            return self.compute_limits(values)
        unit_range = np.clip(self.to_unit(self._completion_range), 0.0, 1.0)
        unit_range = np.where(np.isfinite(self.censoring_limits), self.truncation_bounds, unit_range)
        return self.compute_limits(
            values,
            np.where(self._is_within_range(values), unit_range[:, None], self.truncation_bounds[:, None]),
        )

    @cached_property
    def _completion_range(self) -> Array:
        return np.where(np.isfinite(self.user_bounds) | (not self.is_boxed), self.bounds, self.observed_range)

    def _is_within_range(self, values: Array) -> Array:
        low, high = self._completion_range
        return ~((values < low) | (values > high)).any(axis=1, keepdims=True)

    def fill_from_peak(self, values: Array, coordinates: Array) -> Array:
        """Return ``values`` with its missing values taken from the coordinates of a peak."""
        completed = self.from_unit(coordinates)
        completed = np.where(
            self._is_within_range(values), np.clip(completed, *self._completion_range), completed
        )
        completed = np.where(np.isnan(values), completed, values)
        if self.needs_discretization:
            self.discretize_draws(completed[:, None], np.isnan(values), None)
        return completed


def snap_to_bounds(x: Array, bounds: Array, snap_distances: Array, rng: np.random.Generator) -> Array:
    """Move values to their bounds by random steps with mean zero.

    A value at distance d from a bound moves to it with probability exp(-d / snap_distance), and otherwise
    away from it. ``x`` has shape (rows, draws) and ``snap_distances`` (rows, 2).
    """
    for end in np.flatnonzero(snap_distances.any(axis=0)):
        distance = x - bounds[end]
        keep_probability = np.maximum(
            -np.expm1(-np.abs(distance) / snap_distances[:, end, None]), np.abs(distance) / np.ptp(bounds)
        )
        x = bounds[end] + np.divide(
            distance, keep_probability, out=np.zeros_like(x), where=rng.random(x.shape) < keep_probability
        )
    return x
