"""`Beliefs`: the fitted density of a harmony agent, and its queries."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any, Literal

import numpy as np
import pandas as pd

from gmeest._jit import Array
from gmeest.data.memory import validate_memory_use
from gmeest.errors import GMEError, validate_count, validate_keywords, validate_names
from gmeest.harmony import plots, predictive
from gmeest.harmony.economy import decisions
from gmeest.harmony.gains.explicit_gains import KnowledgeAtoms
from gmeest.harmony.gains.mixture import Mixture
from gmeest.harmony.learning.update import update_state, validate_memory
from gmeest.harmony.sampling import completion, expectations, heat_bath, mixing
from gmeest.harmony.sampling.bound_warnings import warn_of_extrapolation
from gmeest.harmony.state import BeliefState
from gmeest.inference.jobs import create_generator
from gmeest.io.archive import Saveable

_SAMPLER_OPTIONS = ("chains", "thin", "scan", "n_jobs", "progress")


class Beliefs(Saveable):
    """A maximum-entropy density over the variables, as returned by `HarmonyAgent.fit`.

    Most methods take ``known``, the values to condition on, in the data's own units. A dict or a
    Series is one situation. A DataFrame, with NaN for what is unknown, is one situation a row, and is
    answered with a row for each. A known value outside the observed range follows the relation; a
    `GMEWarning` says if an automatic bound then decides the answer.

    `sample`, `expect`, `diagnose` and `decide` run the heat bath, and take the options listed under `sample`.
    They take the weights as true. `interval` and `impute` also carry the uncertainty of the fit.
    """

    saved_kind = "beliefs"

    def __init__(self, state: BeliefState) -> None:
        self._state = state
        self._variables = state.variables
        self._density = state.density

    @property
    def variables(self) -> list[Any]:
        """The names of the variables."""
        return list(self._variables.columns)

    @property
    def columns(self) -> list[Any]:
        """The columns of the data from which the variables come, through a formula or lags."""
        unlagged = self._variables.unlagged
        return list(unlagged.columns if unlagged.design is None else unlagged.design.variables)

    @property
    def kinds(self) -> pd.Series:
        """Each variable's scale, preceded by ``count`` for integers, or its discrete kind."""
        kinds = self._density.space.kinds
        variables = self._variables
        labels = [kinds[column_slice.start] for column_slice in variables.column_slices.values()]
        return pd.Series(labels, pd.Index(variables.columns), name="kind")

    @property
    def lags(self) -> int:
        """How many lags of each variable are among the variables."""
        return self._variables.lags

    @property
    def recent(self) -> pd.DataFrame:
        """The last `lags` rows learned from, oldest first, at which a forecast starts."""
        unlagged = self._variables.unlagged
        recent = self._state.recent
        return unlagged.decode(np.empty((0, len(unlagged.names))) if recent is None else recent.copy())

    @property
    def bounds(self) -> pd.DataFrame:
        """The lower and upper bound of each variable's support; infinite if it is unbounded."""
        return pd.DataFrame(
            self._density.space.bounds.T, self._variables.index, ["lower", "upper"], copy=True
        )

    @property
    def weights(self) -> pd.Series:
        """The weight lambda of each gain. Built-in gains are functions of the variables on the unit box."""
        return pd.Series(self._density.weights, self._density.gains.get_labels(), name="weight", copy=True)

    @property
    def moments(self) -> pd.DataFrame:
        """Each gain's mean in the data (``target``) and under the beliefs (``fitted``)."""
        gains = self._density.gains
        fit = self._state.fit
        if fit is not None:
            return pd.DataFrame({"target": fit.target, "fitted": fit.fitted}, gains.get_labels())
        points = self._density.population[0]
        fitted = gains.compute_means(points, np.full(len(points), 1.0 / len(points)))
        return pd.DataFrame({"target": np.nan, "fitted": fitted}, gains.get_labels())

    @property
    def entropy(self) -> float:
        """The entropy in nats, by simulation, relative to uniform beliefs on the unit box."""
        return self._density.entropy

    @property
    def converged(self) -> bool:
        """Whether learning met its tolerance. Only trace learning returns beliefs for which it did not."""
        return self._state.fit is None or self._state.fit.converged

    @property
    def nobs(self) -> float | None:
        """The observations behind the beliefs; None if they come from moments or weights."""
        return self._state.nobs

    @property
    def component_count(self) -> int:
        """The number of latent categories that ``gains="mixture"`` chose; 1 for other gains."""
        gains = self._density.gains
        return gains.components.component_count if isinstance(gains, Mixture) else 1

    @property
    def strengths(self) -> pd.Series:
        """Each knowledge atom's strength, ``sigma = lambda / (1 - kappa)``."""
        return (self.weights / (1.0 - self._get_atoms().kappa)).rename("strength")

    def terms(self, data: Any) -> pd.DataFrame:
        """Return the unlagged variables at rows of ``data``.

        Parameters
        ----------
        data : DataFrame, or dict for one row

        Returns
        -------
        DataFrame
            For beliefs from a formula, its terms; NaN where the data leave one open.
        """
        unlagged = self._variables.unlagged
        return unlagged.decode(unlagged.encode(table := unlagged.select_columns(data)), table.index)

    def _read_known(self, known: Any) -> tuple[Array, pd.Index | None]:
        values, index = self._variables.read_known(known)
        warn_of_extrapolation(self._density, values)
        return values, index

    def sample(self, known: Any = None, draws: int = 1000, rng: Any = None, **options: Any) -> pd.DataFrame:
        """Draw the unknown variables from the heat bath, with the known ones clamped.

        Parameters
        ----------
        known : dict, Series or DataFrame, optional
        draws : int
            The number of draws for each situation.
        rng : int or numpy.random.Generator, optional
        **options
            ``chains``
                The number of chains, which start far apart: 4 where there is one peak, and else up to 32.
            ``thin``
                The sweeps between draws. By default 1; chains that do not mix then run again at 8, and
                failing that give way to populations cooled from the uniform, which can weigh separate peaks.
            ``scan``
                ``"systematic"``, or ``"random"`` for the paper's heat bath, which redraws one randomly
                chosen variable at a time.
            ``n_jobs``, ``progress``
                Workers, as in joblib, and whether to show a progress bar. The numbers depend on neither.

        Returns
        -------
        DataFrame
            A row for each draw, chain after chain. For a DataFrame ``known``, the index is (row, draw).

        Warns
        -----
        GMEWarning
            If R-hat exceeds 1.05, or the effective sample size is below 100.

        Examples
        --------
        >>> beliefs = HarmonyAgent(gmeest.datasets.load("macrodata")[["infl", "unemp"]]).fit(rng=0)
        >>> beliefs.sample({"unemp": 8.0}, draws=500, rng=0).shape
        (500, 2)
        """
        values, index = self._read_known(known)
        draws = validate_count("draws", draws, 1)
        validate_memory_use(
            "The sample", 2 * len(values) * draws, values.shape[1], "Ask for fewer draws, or use expect."
        )
        batches = self._build_sampler(draws, options).sample_rows(
            values, partial(heat_bath.Draws.to_points, count=draws), rng
        )
        labels = None if index is None else _build_product_index(index, pd.RangeIndex(draws, name="draw"))
        return self._variables.decode(np.concatenate(batches).reshape(-1, values.shape[1]), labels)

    def expect(
        self,
        known: Any = None,
        f: Callable[[Any], Any] | None = None,
        rng: Any = None,
        *,
        draws: int | None = None,
        **options: Any,
    ) -> Any:
        """Return the conditional mean of every variable, or of a function of them, from the heat bath.

        Parameters
        ----------
        known : dict, Series or DataFrame, optional
        f : callable, optional
            From a DataFrame of draws to a value for each draw, or to a dict or DataFrame of several. A
            function that works only on single numbers is called on one draw at a time, which is slower.
        rng : int or numpy.random.Generator, optional
        draws : int, optional
            The draws for each situation, by default fewer the more rows there are. The error is at most about
            ``1 / sqrt(draws)`` standard deviations, and `diagnose` measures it. Without ``f``, default
            beliefs average the bath's conditional means, whose error is far smaller and often none.
        **options
            As for `sample`.

        Returns
        -------
        Series or DataFrame
            Over all variables, with the probability of each level of a categorical one. For an ``f`` with one
            value, a float or a Series.

        Examples
        --------
        >>> beliefs = HarmonyAgent(gmeest.datasets.load("macrodata")[["infl", "unemp"]]).fit(rng=0)
        >>> print(f"{beliefs.expect({'unemp': 8.0}, rng=0)['infl']:.0f}")
        4
        >>> chance = beliefs.expect({"unemp": 8.0}, lambda draws: draws["infl"] > 5, rng=0)
        """
        values, index = self._read_known(known)
        sampler = self._build_sampler(draws, options)
        if f is None and expectations.is_applicable(sampler):
            means = expectations.estimate_means(sampler, values, self.nobs, rng)[0]
            table = means[..., None]
            names = self._variables.index
        else:
            table, names = self._summarize_draws(values, f, sampler, rng)
        if names is None:
            return float(table[0, 0, 0]) if index is None else pd.Series(table[:, 0, 0], index)
        return (
            pd.Series(table[0, :, 0], names) if index is None else pd.DataFrame(table[..., 0], index, names)
        )

    def diagnose(
        self,
        known: Any = None,
        f: Callable[[Any], Any] | None = None,
        rng: Any = None,
        *,
        draws: int | None = None,
        **options: Any,
    ) -> pd.DataFrame:
        """Return the result of `expect` with its standard deviation and Monte Carlo diagnostics.

        Parameters
        ----------
        known, f, rng, draws, **options
            As for `expect`.

        Returns
        -------
        DataFrame
            A row for each variable or value of ``f``, within each row of ``known``. The columns are ``mean``,
            ``std``, the mean's Monte Carlo standard error ``mcse``, the effective sample size ``ess``, and
            the split R-hat ``rhat``.
        """
        values, index = self._read_known(known)
        sampler = self._build_sampler(draws, options)
        if f is None and expectations.is_applicable(sampler):
            means, errors = expectations.estimate_means(sampler, values, self.nobs, rng)
            table, names = self._summarize_draws(values, f, sampler, rng)
            table[..., 0] = means
            table[..., 2] = errors
        else:
            table, names = self._summarize_draws(values, f, sampler, rng)
        names = pd.Index(["f"]) if names is None else names
        labels = names if index is None else _build_product_index(index, names.rename("variable"))
        return pd.DataFrame(
            table.reshape(-1, len(mixing.STATISTIC_NAMES)), labels, list(mixing.STATISTIC_NAMES)
        )

    def _summarize_draws(
        self, values: Array, f: Any, sampler: heat_bath.Sampler, rng: Any
    ) -> tuple[Array, pd.Index | None]:
        if f is None:
            return np.concatenate(
                sampler.sample_rows(values, heat_bath.Draws.to_table, rng)
            ), self._variables.index
        if not callable(f):
            raise GMEError(f"f must be a function of the draws, not {f!r}. Pass a seed as rng=.")
        if len(values) == 0:
            return np.empty((0, 1, len(mixing.STATISTIC_NAMES))), None
        tables, names = zip(
            *sampler.sample_rows(values, partial(decisions.summarize_function, f, self._variables), rng),
            strict=True,
        )
        return np.concatenate(tables), None if names[0] is None else pd.Index(names[0])

    def _build_sampler(self, draws: int | None, options: dict[str, Any]) -> heat_bath.Sampler:
        validate_keywords(options, Beliefs.sample, _SAMPLER_OPTIONS)
        return heat_bath.Sampler(self._density, draws, **options)

    def interval(
        self,
        known: Any = None,
        alpha: float = 0.1,
        rng: Any = None,
        *,
        draws: int | None = None,
        n_jobs: int | None = None,
        progress: bool = True,
        **unknown: Any,
    ) -> Any:
        """Return a prediction interval for each unknown value, allowing for the uncertainty of the fit.

        Parameters
        ----------
        known : dict, Series or DataFrame, optional
        alpha : float
            The chance that a value falls outside, half of it on each side.
        rng : int or numpy.random.Generator, optional
        draws : int, optional
            The draws for each situation: 20,000 by default, falling to 400 for a thousand rows or more.
        n_jobs, progress
            As for `sample`.

        Returns
        -------
        Series or DataFrame
            Labelled ``(variable, "lower" | "upper")``. Categorical variables have no interval.

        Examples
        --------
        >>> beliefs = HarmonyAgent(gmeest.datasets.load("macrodata")[["infl", "unemp"]]).fit(rng=0)
        >>> ends = beliefs.interval({"unemp": 8.0}, rng=0)
        >>> bool(ends["infl", "lower"] < 4 < ends["infl", "upper"])
        True
        """
        validate_keywords(unknown, Beliefs.interval)
        alpha = predictive.validate_alpha(alpha)
        draws = draws if draws is None else validate_count("draws", draws, 1)
        return predictive.compute_intervals(
            self._state, *self._read_known(known), alpha, draws, create_generator(rng), n_jobs, progress
        )

    def impute(
        self,
        data: Any,
        m: int = 20,
        rng: Any = None,
        *,
        n_jobs: int | None = None,
        progress: bool = True,
        **unknown: Any,
    ) -> list[pd.DataFrame]:
        """Draw multiple imputations for Rubin's rules, each from its own draw of the weights.

        Parameters
        ----------
        data : DataFrame
            Usually the rows that the beliefs were learned from.
        m : int
            The number of imputations.
        rng : int or numpy.random.Generator, optional
        n_jobs, progress
            As for `sample`.

        Returns
        -------
        list of DataFrame
            Copies of the data with missing values imputed. Other columns stay as they are, and a
            variable that is not a column, such as a formula's term, is added.

        Notes
        -----
        Imputations preserve the means and covariances in the data's units, as an analysis in those units
        requires. A scale that the fit chose is therefore not used, but one that ``kinds`` names is.

        Examples
        --------
        >>> data = gmeest.datasets.load("macrodata")[["infl", "unemp"]]
        >>> data.loc[::5, "infl"] = np.nan
        >>> frames = HarmonyAgent(data).fit(rng=0).impute(data, m=5, rng=0)
        >>> len(frames), int(frames[0].isna().sum().sum())
        (5, 0)
        """
        validate_keywords(unknown, Beliefs.impute)
        m = validate_count("m", m, 1)
        values = predictive.encode_series(self._variables, data)
        warn_of_extrapolation(self._density, values)
        return predictive.draw_imputations(
            self._state, data, values, m, create_generator(rng), n_jobs, progress
        )

    def forecast(
        self,
        steps: int = 1,
        history: Any = None,
        rng: Any = None,
        *,
        alpha: float | None = None,
        draws: int | None = None,
        n_jobs: int | None = None,
        progress: bool = True,
        **unknown: Any,
    ) -> pd.DataFrame:
        """Return the expected path of the variables, for beliefs fitted with ``lags``.

        Parameters
        ----------
        steps : int
            How many periods ahead, up to 10,000.
        history : DataFrame, optional
            Rows in order of time, which the forecast continues. By default, those last learned from.
        rng : int or numpy.random.Generator, optional
        alpha : float, optional
            Add intervals, as `interval` gives them.
        draws : int, optional
            The number of simulated paths. For default beliefs it is 20,000, falling from 10 steps to 2,000
            at 100; for others, 1,000.
        n_jobs, progress
            As for `sample`.

        Returns
        -------
        DataFrame
            A row for each step. With ``alpha`` the columns are ``(variable, "mean" | "lower" | "upper")``.

        Examples
        --------
        >>> data = gmeest.datasets.load("macrodata")[["infl", "unemp"]]
        >>> HarmonyAgent(data, lags=2).fit(rng=0).forecast(4, rng=0).shape
        (4, 2)
        """
        validate_keywords(unknown, Beliefs.forecast)
        steps = validate_count("steps", steps, 1)
        draws = draws if draws is None else validate_count("draws", draws, 1)
        alpha = None if alpha is None else predictive.validate_alpha(alpha)
        recent = predictive.read_history(self._state, history)
        return predictive.compute_forecasts(
            self._state, recent, steps, alpha, draws, create_generator(rng), n_jobs, progress
        )

    def complete(
        self,
        known: Any = None,
        rng: Any = None,
        *,
        schedule: Any = "geometric",
        sweeps: int | None = None,
        restarts: int | None = None,
        n_jobs: int | None = None,
        progress: bool = True,
        **unknown: Any,
    ) -> Any:
        """Return the conditional mode of the unknown variables, by annealing and a final ascent.

        Parameters
        ----------
        known : dict, Series or DataFrame, optional
        rng : int or numpy.random.Generator, optional
        schedule : {"geometric", "logarithmic"}, array_like or callable
            ``"logarithmic"`` is the paper's ``T = N Delta / ln t``. Your own is a temperature for each sweep,
            or a function of the sweep's number t = 1, 2, ...
        sweeps : int, optional
            The length of an anneal: 60 if geometric (16 for a mixture), and otherwise 1,000.
        restarts : int, optional
            The number of anneals, 16 to 48 by default (from 8 for a mixture). If the best four differ, the
            variables on which they do are annealed again. With the last three options left alone, beliefs
            that are known to have one peak go straight to the ascent.
        n_jobs, progress
            As for `sample`.

        Returns
        -------
        Series or DataFrame
            Over all variables.

        Notes
        -----
        The mode is taken on each variable's scale, and a count takes its most probable value. Where beliefs
        end at automatic bounds, as exact fits and other gains do, it stays within the range of the data
        unless a known value is outside it.

        Examples
        --------
        >>> beliefs = HarmonyAgent(gmeest.datasets.load("macrodata")[["infl", "unemp"]]).fit(rng=0)
        >>> beliefs.complete({"unemp": 8.0}, rng=0).index.tolist()
        ['infl', 'unemp']
        """
        validate_keywords(unknown, Beliefs.complete)
        values, index = self._read_known(known)
        peaks = completion.complete_rows(
            self._density, values, rng, schedule, sweeps, restarts, n_jobs, progress
        )
        if index is not None:
            return self._variables.decode(peaks, index)
        if self._variables.levels:
            return self._variables.decode(peaks).iloc[0].rename(None)
        return pd.Series(peaks[0], self._variables.index)

    def harmony(self, points: Any) -> Any:
        """Return the harmony U, which is the log density on the unit box up to a constant.

        Parameters
        ----------
        points : dict, Series, DataFrame or array_like
            A value for every variable.

        Returns
        -------
        float or Series
        """
        coordinates, index = self._read_points(points)
        harmony = self._density.compute_harmony(coordinates)
        return float(harmony[0]) if index is None else pd.Series(harmony, index, name="harmony")

    def activations(self, points: Any) -> pd.DataFrame:
        """Return the state of each knowledge atom at a point, such as a completion.

        Parameters
        ----------
        points : dict, Series, DataFrame or array_like
            A value for every variable.

        Returns
        -------
        DataFrame
            A row for each atom, within each row of ``points``: its ``match`` xi, whether it is ``active``,
            its ``strength``, and its share of the ``harmony``.
        """
        atoms = self._get_atoms()
        coordinates, index = self._read_points(points)
        match = atoms.compute_matches(coordinates).ravel()
        strengths = np.tile(self.strengths, len(coordinates))
        harmony = strengths * np.maximum(match - atoms.kappa, 0.0) + 0.0
        names = pd.Index(atoms.get_labels(), name="atom")
        columns = {"match": match, "active": match >= atoms.kappa, "strength": strengths, "harmony": harmony}
        return pd.DataFrame(columns, names if index is None else _build_product_index(index, names))

    def _get_atoms(self) -> KnowledgeAtoms:
        if not isinstance(self._density.gains, KnowledgeAtoms):
            raise NoAtomsError(
                f"These beliefs have {self._state.gains_spec.kind} gains, not gains=Atoms(...)."
            )
        return self._density.gains

    def _read_points(self, points: Any) -> tuple[Array, pd.Index | None]:
        values, index = self._variables.read_known(points)
        if (missing_mask := np.isnan(values).any(axis=0)).any():
            name = self._variables.names[missing_mask.argmax()]
            raise GMEError(f"A point needs every variable, but {name!r} is missing. Use complete first.")
        self._density.space.validate_values(values)
        return self._density.space.to_unit(values), index

    def decide(
        self,
        payoff: decisions.Payoff,
        actions: Any,
        known: Any = None,
        rule: Literal["expected", "completion", "representative"] = "expected",
        rng: Any = None,
        **options: Any,
    ) -> Any:
        """Return the action that maximises ``payoff`` under a decision ``rule``.

        Parameters
        ----------
        payoff : callable
            ``payoff(action, draws)`` gives the payoff of one action at each row of a DataFrame of draws.
        actions : list, (low, high), or list or dict of (low, high)
            A list or an array holds the choices. A tuple of two numbers is an interval. A list or a dict of
            up to 10 such tuples is a vector of continuous actions, which ``payoff`` receives as an array or a
            dict.
        known : dict, Series or DataFrame, optional
        rule : {"expected", "completion", "representative"}
            Maximise the expected payoff; or act as if the completion were true; or take the mean action of
            many agents, each of whom acts as if one draw from the heat bath were true.
        rng : int or numpy.random.Generator, optional
        **options
            Those of `expect`, or for ``rule="completion"`` those of `complete`.

        Returns
        -------
        action, or Series of actions
            Where the actions are not numbers, the representative agent's is the share who take each. A vector
            of actions is an array, or a Series if it has names; for several situations, a DataFrame.

        Examples
        --------
        >>> beliefs = HarmonyAgent.from_moments({"demand": 0.3}, bounds=(0, 1)).fit(rng=0)
        >>> order = beliefs.decide(lambda q, draws: 4 * np.minimum(q, draws["demand"]) - q, (0, 1), rng=0)
        >>> print(f"{order:.2f}")
        0.45
        """
        validate_names("rule", [rule], ["expected", "completion", "representative"])
        if not callable(payoff):
            raise GMEError(f"payoff must be a function of an action and the draws, not {payoff!r}.")
        choose_for_draws = partial(decisions.choose_action, payoff, decisions.read_actions(actions), rule)
        values, index = self._read_known(known)
        if rule == "completion":
            peaks = completion.complete_rows(self._density, values, rng, **options)
            chosen = [choose_for_draws(self._variables.decode(peak[None])) for peak in peaks]
        else:
            sampler = self._build_sampler(options.pop("draws", None), options)
            batches = sampler.sample_rows(
                values, partial(decisions.choose_action_by_row, choose_for_draws, self._variables), rng
            )
            chosen = [action for batch in batches for action in batch]
        if index is None:
            return chosen[0]
        if chosen and isinstance(chosen[0], pd.Series | np.ndarray):
            return pd.DataFrame(chosen).set_axis(index)
        return pd.Series(chosen, index, name="action")

    def update(
        self, data: Any, memory: float = 1.0, rng: Any = None, *, nobs: float | None = None, **unknown: Any
    ) -> "Beliefs":
        """Learn from further rows, with the options of the first fit. These beliefs stay as they are.

        Parameters
        ----------
        data : DataFrame, or dict for one row
            Missing values and absent columns are allowed. With ``lags``, the rows continue the series.
        memory : float
            From 0 to 1: what an earlier observation counts for beside a new one. At 1 the result is the
            fit to all the rows.
        rng : int or numpy.random.Generator, optional
        nobs : float, optional
            How many observations the present beliefs count for. Beliefs from moments or weights need it.

        Returns
        -------
        Beliefs

        Notes
        -----
        Where the earlier rows are not at hand, as after `remove_data`, their moments take their place, and
        the levels of the variables stay as they were, as does each scale that still suits the data.

        Examples
        --------
        >>> data = gmeest.datasets.load("macrodata")[["infl", "unemp"]]
        >>> HarmonyAgent(data[:100]).fit(rng=0).update(data[100:], memory=0.5, rng=0).nobs
        153.0
        """
        validate_keywords(unknown, Beliefs.update)
        nobs = self.nobs if nobs is None else nobs
        validate_memory(memory)
        if not (isinstance(nobs, Real) and 0 < nobs < np.inf):
            raise GMEError(
                f"nobs must be the positive number of observations that these beliefs count for; got {nobs}."
            )
        return type(self)(update_state(self._state, data, memory * nobs, create_generator(rng)))

    def remove_data(self) -> None:
        """Forget the training rows. Their moments, ranges and quantiles, which the beliefs need, remain."""
        self._state = replace(self._state, rows=None, recent=None)

    def summary(self, max_gains: int | None = 30) -> Any:
        """Summarise the variables, the gains' weights and means, the entropy and convergence.

        Parameters
        ----------
        max_gains : int or None
            The maximum number of gains to show; None shows all.

        Returns
        -------
        Summary
            It prints as text, and has ``as_html``, ``as_latex`` and ``as_csv``.
        """
        from gmeest.harmony.summary import build_summary  # statsmodels takes a second to import

        gain_limit = None if max_gains is None else validate_count("max_gains", max_gains, 1)
        return build_summary(self._state, self.moments, self.diagnose(rng=0), gain_limit)

    def plot_density(
        self, known: Any = None, variables: Any = None, rng: Any = None, *, ax: Any = None, **options: Any
    ) -> Any:
        """Plot each unknown variable's conditional density, with its expectation and its completion.

        Parameters
        ----------
        known : dict or Series, optional
        variables : name or list of names, optional
            By default the first twelve that are unknown.
        rng : int or numpy.random.Generator, optional
        ax : Axes or array of Axes, optional
        **options
            Those of `expect`.

        Returns
        -------
        matplotlib.figure.Figure
        """
        values = self._read_single_row(known)
        rng = create_generator(rng)
        plotted_names = plots.select_variables(self._variables, self._density.space, values[0], variables)
        draws = self._build_sampler(options.pop("draws", None), options).sample_rows(
            values, heat_bath.Draws.to_points, rng
        )[0][0]
        peak = completion.complete_rows(self._density, values, rng)[0]
        return plots.plot_densities(self._variables, self._density.space, draws, peak, plotted_names, ax)

    def plot_trace(
        self,
        known: Any = None,
        variables: Any = None,
        rng: Any = None,
        *,
        draws: int = 1000,
        chains: int = 4,
        ax: Any = None,
        **options: Any,
    ) -> Any:
        """Plot each unknown variable along the chains, with its R-hat and effective sample size.

        Parameters
        ----------
        known, variables, rng, ax
            As for `plot_density`.
        draws, chains, **options
            As for `sample`.

        Returns
        -------
        matplotlib.figure.Figure
        """
        values = self._read_single_row(known)
        sampler = self._build_sampler(draws, {"thin": 1, "chains": chains} | options)
        plotted_names = plots.select_variables(self._variables, self._density.space, values[0], variables)
        return plots.plot_traces(
            self._variables, sampler.sample_rows(values, lambda run: run, rng)[0], plotted_names, ax
        )

    def plot_annealing(
        self,
        known: Any = None,
        rng: Any = None,
        *,
        schedule: Any = "geometric",
        sweeps: int | None = None,
        restarts: int = 8,
        ax: Any = None,
    ) -> Any:
        """Plot the temperature, the harmony of each anneal, and the best anneal's path.

        Parameters
        ----------
        known, rng, schedule, sweeps, restarts
            As for `complete`.
        ax : array of three Axes, optional

        Returns
        -------
        matplotlib.figure.Figure
        """
        values = self._read_single_row(known)
        temperatures = completion.read_schedule(self._density, schedule, sweeps)
        plotted_names = plots.select_variables(self._variables, self._density.space, values[0], None)
        shifts = self._density.compute_shifts(values)
        path = []
        lower, upper = self._density.space.compute_completion_limits(values) - shifts
        restarts = validate_count("restarts", restarts, 1)
        validate_memory_use(
            "The anneals", 3 * restarts * temperatures.size, values.shape[1], "Ask for fewer sweeps."
        )
        self._density.run_anneals(
            (lower, upper),
            temperatures,
            restarts,
            create_generator(rng),
            lambda states: path.append(states[0].copy()),
        )
        return plots.plot_annealing(
            self._variables, self._density, temperatures, np.array(path), shifts, plotted_names, ax
        )

    def _read_single_row(self, known: Any) -> Array:
        values = self._read_known(known)[0]
        if len(values) != 1:
            raise GMEError(f"known must hold one situation for a plot; got {len(values)} rows.")
        return values

    def __repr__(self) -> str:
        kind = self._state.gains_spec.kind
        return f"<Beliefs: {len(self.variables)} variables, {self._density.weights.size} {kind} gains>"


class NoAtomsError(GMEError, AttributeError):
    """Also an AttributeError, so that tools which list an object's attributes pass over ``strengths``."""


def _build_product_index(row_index: pd.Index, inner_index: pd.Index) -> pd.MultiIndex:
    """Return the product of two indexes, keeping all levels of ``row_index``."""
    outer_levels = [
        row_index.get_level_values(level).repeat(len(inner_index)) for level in range(row_index.nlevels)
    ]
    return pd.MultiIndex.from_arrays(
        [*outer_levels, inner_index[np.tile(np.arange(len(inner_index)), len(row_index))]]
    )
