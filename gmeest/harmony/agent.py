"""`HarmonyAgent`: the model that is fitted to rows or to stated moments."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import pandas as pd

from gmeest.data.environment import get_caller_environment
from gmeest.data.formula.reading import build_first_table
from gmeest.data.frames import to_frame
from gmeest.errors import GMEError, validate_keywords
from gmeest.harmony.beliefs import Beliefs
from gmeest.harmony.gains.choice import GainsSpec
from gmeest.harmony.gains.family import Gains
from gmeest.harmony.gains.pairwise import Pairwise, extract_precision
from gmeest.harmony.inputs import MomentInputs, RowInputs, build_gains_from_bounds, read_moments, read_rows
from gmeest.harmony.learning import moment_inputs
from gmeest.harmony.learning.learner import build_gains, choose_space, fit_rows, fit_weights
from gmeest.harmony.learning.targets import StatedMoments
from gmeest.harmony.sampling.density import Density, Generator
from gmeest.harmony.state import BeliefState, LearnerOptions
from gmeest.harmony.variables.columns import Variables, to_table
from gmeest.inference.jobs import create_generator


class HarmonyAgent:
    """An agent whose beliefs are the maximum-entropy density that matches the data's moments.

    Each variable is put on a scale, and that is mapped so that the data lie in the unit box. The beliefs are
    proportional to ``exp(U(r))``, where the harmony ``U`` is a weighted sum of gains, with weights that make
    the gains' means match the data's.

    Parameters
    ----------
    data : DataFrame, dict of columns or array
        A column for each variable, with NaN for missing values. Text and categories are categorical
        variables.
    gains : {"pairwise", "mixture", "tent", "example"}, Atoms or callable
        The statistics whose means the beliefs match.

        - ``"pairwise"``: each variable and each product of two, so means and covariances. Up to 200
          variables.
        - ``"mixture"``: the same within each of some latent categories, whose number is chosen from the
          data. For curved relations, regimes and several peaks. Up to 50 variables.
        - ``"tent"``: piecewise-linear bumps and their products in pairs, for curved relations and several
          peaks. Up to 20 variables.
        - ``"example"``: the paper's gain (2.1), under which the variables are independent.
        - `Atoms`: the paper's knowledge atoms.
        - A function from a 1-d array of the variables, in their own units, to a tuple of numbers. numba
          compiles it if it can.
    bounds : dict or (low, high), optional
        Limits by variable, or one pair for all; None leaves an end automatic. By default an automatic end is
        open, unless it has a boundary mass or the data never cross a nearby zero. Other gains and exact fits
        need a box, and then it lies a quarter of the data's range beyond it.
    kinds : dict, optional
        By variable, in place of the automatic choice: a scale, ``"linear"``, ``"log"`` or ``"scores"`` for
        normal scores; ``"count"`` for integers on the best scale; or ``"category"``.
    lags : int
        For rows in order of time: each variable ``x`` is joined by its lags ``x.L1``, ``x.L2``, ..., and
        the beliefs can `~Beliefs.forecast`.
    freq_weights : array_like or str, optional
        How many observations each row counts for, or the name of the column that says so.
    neighbors : list of pairs, optional
        The pairs of variables that interact, for pairwise gains. The fit matches the covariances of these
        pairs and has the greatest entropy elsewhere, so each variable depends on the rest only through its
        neighbours. Up to 2,000 variables.

    Attributes
    ----------
    variables : list
        The names of the variables.

    References
    ----------
    El-Gamal, M. A. (1989). Real expectations: a harmony theoretic approach to decision making under
    uncertainty. Rochester Center for Economic Research, Working Paper 176.

    Examples
    --------
    >>> data = gmeest.datasets.load("macrodata")
    >>> beliefs = HarmonyAgent(data[["infl", "unemp", "tbilrate"]]).fit(rng=0)
    >>> forecast = beliefs.expect({"unemp": 8.0}, rng=0)
    """

    def __init__(
        self,
        data: Any,
        gains: Any = "pairwise",
        bounds: Any = None,
        *,
        kinds: Mapping[Any, str] | None = None,
        lags: int = 0,
        freq_weights: Any = None,
        neighbors: Any = None,
        **unknown: Any,
    ) -> None:
        validate_keywords(unknown, HarmonyAgent.__init__)
        if not isinstance(data, RowInputs | MomentInputs):
            is_series = isinstance(data, pd.Series)
            frame = data.to_frame("x1" if data.name is None else data.name) if is_series else to_table(data)
            table = (
                frame.drop(columns=freq_weights, errors="ignore") if isinstance(freq_weights, str) else frame
            )
            data = read_rows(frame, table, None, gains, bounds, kinds, lags, freq_weights, neighbors)
        self._inputs: RowInputs | MomentInputs = data

    @classmethod
    def from_formula(
        cls,
        formula: str,
        data: Any,
        gains: Any = "pairwise",
        bounds: Any = None,
        *,
        kinds: Mapping[Any, str] | None = None,
        lags: int = 0,
        freq_weights: Any = None,
        neighbors: Any = None,
        eval_env: Any = None,
        **unknown: Any,
    ) -> "HarmonyAgent":
        """Create an agent whose variables are the terms of a formula.

        Parameters
        ----------
        formula : str
            A right side alone, such as ``"~ a + np.log(b) + C(g)"``. It is evaluated as Python code.
        data : DataFrame or dict of columns
        gains, bounds, kinds, lags, freq_weights, neighbors
            As for `HarmonyAgent`. Bounds, kinds, lags and neighbors are those of the terms.
        eval_env : int or dict, optional
            Where the formula finds names other than columns, as in statsmodels.

        Returns
        -------
        HarmonyAgent
            Its beliefs take a known value under a column's name or a term's, and answer in terms.

        Examples
        --------
        >>> data = gmeest.datasets.load("macrodata")
        >>> HarmonyAgent.from_formula("~ infl + np.log(unemp)", data).variables
        ['infl', 'np.log(unemp)']
        """
        validate_keywords(unknown, HarmonyAgent.from_formula)
        frame = to_frame(data)
        table, design = build_first_table(formula, frame, get_caller_environment(eval_env))
        return cls(read_rows(frame, table, design, gains, bounds, kinds, lags, freq_weights, neighbors))

    @classmethod
    def from_moments(
        cls, mean: Any, cov: Any = None, *, bounds: Any = None, gains: Any = "pairwise", **unknown: Any
    ) -> "HarmonyAgent":
        """Create an agent from stated moments, without rows. Its `fit` matches them exactly.

        Parameters
        ----------
        mean : dict, Series or array_like
            The mean of each variable, in its own units. With other gains, the mean of each gain.
        cov : DataFrame, array_like or dict, optional
            The covariance matrix with NaN for what is unknown, or a dict of the known entries: a variance
            under a name, and a covariance under a pair of names.
        bounds : dict or (low, high), optional
            A variable with no variance needs at least one bound. With other gains than pairwise, this is a
            dict that names the variables and gives both bounds of each.
        gains : "pairwise", "example", Atoms or callable

        Returns
        -------
        HarmonyAgent

        Raises
        ------
        InfeasibleError
            Here or in `fit`, if no density has the moments.

        Examples
        --------
        >>> beliefs = HarmonyAgent.from_moments({"demand": 0.3}, bounds=(0, 1)).fit(rng=0)
        """
        validate_keywords(unknown, HarmonyAgent.from_moments)
        return cls(read_moments(mean, cov, bounds, gains))

    @staticmethod
    def from_weights(weights: Any, bounds: Mapping[Any, Any], gains: Any = "pairwise") -> Beliefs:
        """Return beliefs with the given weights, without fitting.

        Parameters
        ----------
        weights : dict, Series or array_like
            By the gains' names, with zero for those left out, or all in order. Pairwise gains are ``"a"``,
            ``"a^2"`` and ``"a:b"``, of variables scaled to run from 0 to 1.
        bounds : dict
            The variables, in order, each with its two bounds.
        gains : "pairwise", "example", Atoms or callable

        Returns
        -------
        Beliefs

        Examples
        --------
        >>> beliefs = HarmonyAgent.from_weights({"x": 8.0, "x^2": -16.0}, {"x": (0, 10)})
        >>> print(f"{beliefs.complete(rng=0)['x']:.1f}")
        2.5
        """
        return _build_beliefs(*build_gains_from_bounds(bounds, gains), weights)

    def with_weights(self, weights: Any, *, exact: bool = False) -> Beliefs:
        """Return beliefs with the given weights, on the scales, bounds and knots that `fit` would choose.

        Parameters
        ----------
        weights : dict, Series or array_like
            As for `from_weights`: for example, a changed copy of `Beliefs.weights`.
        exact : bool
            Whether the weights come from an exact fit, which ends at a box and chooses no scales.

        Returns
        -------
        Beliefs
        """
        inputs = self._inputs
        if isinstance(inputs, MomentInputs):
            return _build_beliefs(inputs.variables, inputs.gains_spec, inputs.gains, weights)
        space = choose_space(inputs.variables, inputs.gains_spec, inputs.rows, inputs.user_bounds, exact)
        return _build_beliefs(
            inputs.variables, inputs.gains_spec, build_gains(inputs.gains_spec, space, inputs.rows), weights
        )

    @property
    def variables(self) -> list[Any]:
        return list(self._inputs.variables.columns)

    def fit(
        self,
        method: Literal["newton", "trace"] = "newton",
        exact: bool = False,
        rng: Any = None,
        *,
        draws: int | None = None,
        maxiter: int | None = None,
        progress: bool = True,
        **unknown: Any,
    ) -> Beliefs:
        """Estimate the weights.

        Parameters
        ----------
        method : {"newton", "trace"}
            Newton steps on draws from the heat bath, or the paper's trace learning, which is always exact
            and can be thousands of times slower.
        exact : bool
            Match every gain's mean on a box, in the data's own units, as the paper does. On skewed data that
            can fail, or put peaks in corners. By default a light penalty keeps the weights finite, and
            pairwise beliefs have one peak, choose each variable's scale and need no box.
        rng : int or numpy.random.Generator, optional
        draws : int, optional
            The draws behind the last Newton step, which match the moments to about ``1 / sqrt(draws)``
            standard deviations. A default fit draws only for variables near a bound, or for many discrete
            ones, and then enough to stay well within the data's standard errors.
        maxiter : int, optional
            The maximum number of steps: by default 200 of Newton's, or 100,000 of trace learning.
        progress : bool
            Whether to show a progress bar, here and in `Beliefs.update`.

        Returns
        -------
        Beliefs

        Raises
        ------
        InfeasibleError
            If no density has the moments.
        ConvergenceError
            If Newton's method does not converge. Trace learning warns instead, and returns what it has
            learned so far with ``converged`` false.

        Examples
        --------
        >>> beliefs = HarmonyAgent(gmeest.datasets.load("macrodata")[["infl", "unemp"]]).fit(rng=0)
        >>> beliefs.converged
        True
        """
        validate_keywords(unknown, HarmonyAgent.fit)
        inputs = self._inputs
        rng = create_generator(rng)
        exact = bool(exact) or method == "trace" or isinstance(inputs, MomentInputs)
        options = LearnerOptions(method, exact, draws, maxiter, progress)
        if exact and inputs.gains_spec.kind == "mixture":
            raise GMEError(
                "gains='mixture' is fitted by penalised EM. Leave exact=False and method='newton'."
            )
        if isinstance(inputs, MomentInputs):
            return Beliefs(_fit_stated_moments(inputs, options, rng))
        state = fit_rows(inputs.variables, inputs.gains_spec, inputs.rows, inputs.user_bounds, options, rng)
        return Beliefs(replace(state, recent=inputs.recent))

    def __repr__(self) -> str:
        return f"<HarmonyAgent: {len(self.variables)} variables, {self._inputs.gains_spec.kind} gains>"


def _fit_stated_moments(inputs: MomentInputs, options: LearnerOptions, rng: Generator) -> BeliefState:
    gains: Any = inputs.gains
    if inputs.cov is None:
        whitening = gains.whiten_means(inputs.mean, rng)
        mean_and_std = None
        moment_target = StatedMoments(inputs.mean, np.zeros(whitening.start.size))
    else:
        whitening, moment_target = moment_inputs.build_pairwise_target(gains, inputs.mean, inputs.cov)
        mean_and_std = np.array([inputs.mean, np.sqrt(np.diag(inputs.cov))])
    fit = fit_weights(gains, whitening, moment_target, options, rng)
    density = moment_inputs.remove_box(Density(gains, fit.weights))
    return BeliefState(inputs.variables, inputs.gains_spec, density, options, fit, mean_and_std)


def _build_beliefs(variables: Variables, gains_spec: GainsSpec, gains: Gains, weights: Any) -> Beliefs:
    weights = moment_inputs.read_vector(weights, gains.get_labels(), "weights", default=0.0)
    space = gains.space
    if isinstance(gains, Pairwise) and (is_unbounded := np.isinf(space.truncation_bounds).any(axis=0)).any():
        precision_matrix = extract_precision(gains.terms.to_matrix(weights))[
            np.ix_(is_unbounded, is_unbounded)
        ]
        if np.linalg.eigvalsh(precision_matrix)[0] <= 0:  # such a harmony has a density only on a box
            box_bounds = space.from_unit(np.array([np.zeros(is_unbounded.size), space.is_varying]))
            gains = Pairwise(replace(space, is_boxed=True, bounds=box_bounds), gains.pairs)
    return Beliefs(BeliefState(variables, gains_spec, Density(gains, weights)))
