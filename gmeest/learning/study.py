"""Monte Carlo studies of learning from repeated samples."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from gmeest._jit import Array
from gmeest.base.model import EntropyModel
from gmeest.base.options import read_memory, validate_fraction
from gmeest.base.support_points import read_floats
from gmeest.data.environment import get_caller_environment
from gmeest.data.frames import to_frame
from gmeest.data.memory import validate_memory_use
from gmeest.data.rows import RowSelection
from gmeest.errors import GMEError, collect_warnings, validate_count, validate_keywords, validate_names
from gmeest.inference.jobs import run_jobs, split_seeded_batches
from gmeest.inference.resampling import MAX_TOTAL_CELLS, get_batch_size
from gmeest.learning.learners import MEASURE_COUNT, EntropyLearner, LeastSquaresLearner
from gmeest.learning.model_classes import select_model_class
from gmeest.learning.outcomes import StudyResults
from gmeest.learning.sources import (
    FrameReader,
    FrameRows,
    PopulationSource,
    RowTable,
    Simulator,
    SimulatorSource,
)
from gmeest.learning.user_learners import FunctionLearner, ScikitLearner, UserLearner, is_scikit_estimator
from gmeest.regression.model import GME

DEFAULT_LEARNERS: dict[str, dict[str, Any]] = {
    "paper's chain": {"memory": 0.0},
    "full memory": {"memory": 1.0},
    "stand-alone GME": {"memory": None},
    "pooled OLS": {"estimator": "ols"},
}
# A population's own fit leaves out the options whose names end so, and counts each row this many times.
_REGULARIZATION_SUFFIXES = (
    "support",
    "prior",
    "prior_mean",
    "prior_sd",
    "points",
    "constraints",
    "estimator",
    "noise_weight",
    "form",
)
_POPULATION_COPIES = 1000

Learner = EntropyLearner | LeastSquaresLearner | UserLearner


class LearningStudy:
    """Compare ways of learning from repeated samples, by Monte Carlo.

    Parameters
    ----------
    formula : str, or whatever the model's ``from_formula`` takes
    population : DataFrame, optional
        Samples are drawn from its rows, with replacement.
    simulator : callable, optional
        In place of a population: ``simulator(rng, size, sample)`` returns a DataFrame. ``sample`` counts from
        zero, and the function may leave it out.
    truth : optional
        The true coefficients: a dict or Series by name (only those named are reported), or an array. If they
        drift, a table with a row for each sample, or a function of ``sample``. A simulator needs it. For a
        population the default is its own fit, with no shrinkage: for a regression least squares, and under
        ``selection`` the control function's outcome equation.
    samples : int
        The samples in each replication.
    size : int or sequence of int
        The rows in each sample.
    learners : dict, optional
        Learners to add to ``"paper's chain"``, ``"full memory"``, ``"stand-alone GME"`` and ``"pooled OLS"``.
        Each name maps to a dict of ``memory`` (1 by default, or ``"auto"``; None fits each sample alone) and
        options of the model, such as ``support`` and ``prior_mean``. ``{"estimator": "ols"}`` is least
        squares, for a model with one numeric outcome. A default learner's name with None leaves it out.

        A name may also map to your own estimator, which is fitted to all rows so far, or to
        ``{"estimator": yours, "memory": None}`` for each sample alone. It is a scikit-learn linear model,
        or a function of a DataFrame. The function returns results with ``params`` and perhaps ``bse``; the
        estimates, by term or in order; or a tuple of the estimates and their standard errors.
    selection : str, optional
        A selection equation, which makes the entropy learners `SampleSelectionGME`.
    model : class, optional
        The family, as in `learn`.
    freq_weights : str or array_like, optional
        How many units each row of the population stands for.
    **model_options
        For all the entropy learners.

    Examples
    --------
    >>> fertil1 = gmeest.datasets.load("fertil1")
    >>> study = LearningStudy("kids ~ educ + age", population=fertil1, learners={"fading": {"memory": 0.8}})
    >>> table = study.run(reps=50, rng=0).table.query("sample == 20 and term == 'educ'")
    >>> table.set_index("learner")["mse"].sort_values().index[2]
    'fading'
    """

    def __init__(
        self,
        formula: Any,
        population: Any = None,
        simulator: Callable[..., Any] | None = None,
        truth: Any = None,
        samples: int = 20,
        size: int | Sequence[int] = 30,
        learners: Mapping[str, Any] | None = None,
        *,
        selection: str | None = None,
        model: type | None = None,
        freq_weights: Any = None,
        eval_env: Any = None,
        **model_options: Any,
    ) -> None:
        if (population is None) == (simulator is None):
            raise GMEError("A study needs either a population or a simulator, and not both.")
        if simulator is not None and (truth is None or freq_weights is not None):
            raise GMEError("A simulator needs the truth to be stated, and takes no freq_weights.")
        environment = get_caller_environment(eval_env)
        sample_count = validate_count("samples", samples, 1)
        sizes = size if isinstance(size, Iterable) else [size] * sample_count
        self._sizes = [validate_count("size", row_count, 1) for row_count in sizes]
        if len(self._sizes) != sample_count:
            raise GMEError(f"size lists {len(self._sizes)} samples, but samples is {sample_count}.")
        if simulator is None:
            frame = to_frame(population)
        else:
            simulate = Simulator(simulator)
            rng = np.random.default_rng(0)
            trial = [simulate(rng, row_count, index) for index, row_count in enumerate(self._sizes)]
            frame = pd.concat(trial, ignore_index=True)
        shared_options = model_options | ({} if selection is None else {"selection": selection})

        def build_model(options: Mapping[str, Any]) -> EntropyModel[Any, Any]:
            with collect_warnings():
                return select_model_class(model, options).from_formula(
                    formula, frame, eval_env=environment, **options
                )

        defining_options = select_model_class(model, shared_options).family_class.defining_options
        reference = build_model(
            {
                name: value
                for name, value in shared_options.items()
                if name in defining_options or not name.endswith(_REGULARIZATION_SUFFIXES)
            }
        )
        self._outcome_name = reference.endog_names
        self._learners: dict[str, tuple[Learner, int]] = {}  # each with the index of its table
        tables: list[RowTable] = []
        readers: list[FrameReader] = []
        for name, options in _merge_learners(learners, _has_least_squares(reference)).items():
            try:
                if _is_user_estimator(options.get("estimator")):
                    learner: Learner = _build_user_learner(options, reference, frame)
                    learner_model = reference
                else:
                    learner, learner_model = _build_learner(shared_options | options, reference, build_model)
            except GMEError as error:
                raise type(error)(f"In the learner {name!r}: {error}") from error
            if isinstance(learner, FunctionLearner):
                self._learners[name] = learner, -1  # the source's frames follow its tables
                continue
            is_least_squares = not isinstance(learner, EntropyLearner)
            table = _build_table(learner_model, is_least_squares)
            table_index = next(
                (index for index, other in enumerate(tables) if other.equals(table)), len(tables)
            )
            if table_index == len(tables):
                empty_sample = replace(table.sample.take_rows([0]), frequencies=np.zeros((1, 1)))
                readers.append(
                    FrameReader(
                        learner_model.definition.schema,
                        learner_model.exog_names,
                        is_least_squares,
                        empty_sample,
                    )
                )
                tables.append(table)
            self._learners[name] = learner, table_index
        yields_frames = any(isinstance(learner, FunctionLearner) for learner, _ in self._learners.values())
        self._source: PopulationSource | SimulatorSource
        if simulator is None:
            positions = np.flatnonzero(_build_table(reference).row_indices >= 0)
            probabilities = _read_probabilities(frame, positions, freq_weights)
            self._source = PopulationSource(
                tables, positions, probabilities, frame if yields_frames else None
            )
            truth = _fit_population(reference, probabilities) if truth is None else truth
        else:
            self._source = SimulatorSource.from_trial(simulate, readers, trial, yields_frames)
        self.truth = _read_truth(truth, reference, sample_count)

    def run(
        self,
        reps: int = 200,
        rng: Any = None,
        n_jobs: int | None = None,
        progress: bool = True,
        alpha: float = 0.05,
        **unknown: Any,
    ) -> StudyResults:
        """Run the replications. All learners see the same samples.

        Parameters
        ----------
        reps : int
        rng : seed or Generator, optional
            One seed gives the same numbers for any ``n_jobs``.
        n_jobs : int, optional
            Workers, through joblib.
        progress : bool
            Whether a long run shows a progress bar.
        alpha : float
            Coverage is that of intervals of level 1 - ``alpha``.

        Returns
        -------
        StudyResults
        """
        validate_keywords(unknown, LearningStudy.run)
        reps = validate_count("reps", reps, 2)
        alpha = validate_fraction("alpha", alpha, inclusive=False)
        learners = self._learners
        term_count = max(len(learner.terms) for learner, _ in learners.values())
        cell_count = sum(self._sizes) * term_count
        validate_memory_use(
            "The study's record", reps * len(self._sizes), 10 * len(learners) * term_count, "Use fewer reps."
        )
        if reps * cell_count * len(learners) > MAX_TOTAL_CELLS:
            raise GMEError(
                f"A study is limited to {MAX_TOTAL_CELLS:.0e} fitted cells. Use fewer reps or rows."
            )
        batch_size = min(
            get_batch_size(cell_count / 8), *(learner.max_batch_size for learner, _ in learners.values())
        )
        shared_arguments = (self._source, list(learners.values()), self._sizes, list(self.truth))
        jobs = [(*shared_arguments, *batch) for batch in split_seeded_batches(rng, reps, batch_size)]
        batches = run_jobs(_run_replications, jobs, n_jobs=n_jobs, progress=progress, label="Study")
        runs = np.concatenate(list(batches), axis=3)
        min_size = min(self._sizes)
        max_size = max(self._sizes)
        header = {
            "Dep. Variable:": self._outcome_name,
            "Samples from:": "a population" if isinstance(self._source, PopulationSource) else "a simulator",
            "Samples:": str(len(self._sizes)),
            "Rows in each:": str(min_size) if min_size == max_size else f"{min_size} to {max_size}",
        }
        return StudyResults.from_runs(dict(zip(learners, runs, strict=True)), self.truth, alpha, header)

    def __repr__(self) -> str:
        return f"<LearningStudy of {', '.join(self._learners)} over {len(self._sizes)} samples>"


def _run_replications(
    source: PopulationSource | SimulatorSource,
    learners: Sequence[tuple[Learner, int]],
    sizes: Sequence[int],
    terms: Sequence[str],
    replication_count: int,
    seed: np.random.SeedSequence,
) -> Array:
    samples = source.draw_samples(np.random.default_rng(seed), replication_count, sizes)
    runs = np.full((len(learners), len(sizes), MEASURE_COUNT, replication_count, len(terms)), np.nan)
    for run, (learner, table_index) in zip(runs, learners, strict=True):
        indices = pd.Index(learner.terms).get_indexer(terms)
        run[..., indices >= 0] = learner(samples[table_index])[..., indices[indices >= 0]]
    return runs


def _build_table(model: EntropyModel[Any, Any], is_least_squares: bool = False) -> RowTable:
    assert model.parts.data is not None
    return RowTable.from_data(model.parts.data, is_least_squares)


def _has_least_squares(model: EntropyModel[Any, Any]) -> bool:
    """Return whether it has one numeric outcome, with coefficients that least squares estimates too."""
    names = model.design.names
    return model.model_family.has_linear_outcome and model.exog_names[: len(names)] == names


def _build_learner(
    options: dict[str, Any],
    reference: EntropyModel[Any, Any],
    build_model: Callable[[Mapping[str, Any]], EntropyModel[Any, Any]],
) -> tuple[Learner, EntropyModel[Any, Any]]:
    """Return the learner, and the model whose rows it takes."""
    memory = options.pop("memory", 1.0)
    memory = None if memory is None else read_memory(memory)
    if options.get("estimator") == "ols":
        if memory not in (None, 1.0) or not _has_least_squares(reference):
            raise GMEError("Least squares needs a model with one numeric outcome, and a memory of 1 or None.")
        return LeastSquaresLearner(reference.design.names, memory is not None), reference
    model = build_model(options)
    if memory is not None:
        model.definition.estimator.validate_chain()
    return EntropyLearner(replace(model.parts, data=None), memory), model


def _is_user_estimator(estimator: Any) -> bool:
    return is_scikit_estimator(estimator) or callable(estimator)


def _build_user_learner(
    options: Mapping[str, Any], reference: EntropyModel[Any, Any], frame: pd.DataFrame
) -> UserLearner:
    """Return the learner after a trial fit to ``frame``, as a run would only count its errors."""
    validate_names("option of your own estimator:", options, ["estimator", "memory"])
    estimator = options["estimator"]
    memory = options.get("memory", 1.0)
    if memory not in (None, 1.0):
        raise GMEError(f"Your own estimator takes a memory of 1 or None; got {memory!r}.")
    design = reference.design
    learner: UserLearner
    trial: Any
    if not is_scikit_estimator(estimator):
        terms = _list_reported_terms(reference)
        learner = FunctionLearner(estimator, reference.exog_names, memory is not None, terms)
        trial = FrameRows(frame, np.arange(len(frame))[None])
    elif _has_least_squares(reference):
        learner = ScikitLearner(estimator, design.names, memory is not None, design.intercept_mask)
        trial = _build_table(reference, is_least_squares=True).sample
    else:
        raise GMEError(
            "A scikit-learn estimator needs a model with one numeric outcome. Wrap it in a function of a "
            "DataFrame."
        )
    try:
        learner.fit_replication([trial], 0)
    except GMEError:
        raise
    except Exception as error:
        raise GMEError(f"A trial fit raised {type(error).__name__}: {error}") from error
    return learner


def _read_probabilities(frame: pd.DataFrame, positions: Array, freq_weights: Any) -> Array | None:
    if freq_weights is None:
        return None
    weights = np.nan_to_num(
        RowSelection.from_frame(frame).read_extras({"freq_weights": freq_weights})["freq_weights"][positions]
    )
    if weights.ndim > 1 or weights.min() < 0 or not 0 < weights.sum() < 1e300:
        raise GMEError("freq_weights must be one finite number for each row, none negative and not all zero.")
    return weights / weights.sum()


def _fit_population(reference: EntropyModel[Any, Any], probabilities: Array | None) -> pd.Series:
    """Return the fit to so many copies of the population that its priors have no effect."""
    data = reference.parts.data
    assert data is not None
    copies = _POPULATION_COPIES * (1.0 if probabilities is None else len(data.sample) * probabilities)
    sample = replace(data.sample, frequencies=copies * data.sample.frequencies)
    names = reference.exog_names
    if not (isinstance(reference, GME) and _has_least_squares(reference)):
        solved = reference.replace_parts(data=replace(data, sample=sample)).solve("dual")
        return pd.Series(solved.estimate.params[0], names)[_list_reported_terms(reference)]
    params = pd.Series(LeastSquaresLearner(names, False)([sample])[0, 0, 0], names).dropna()
    if params.empty:
        raise GMEError("The population identifies no coefficient. State the truth.")
    return params


def _list_reported_terms(model: EntropyModel[Any, Any]) -> list[str]:
    """Return the terms of a truth that names none. Under selection they are the outcome's."""
    data = model.parts.data
    has_selection = data is not None and data.dataset is not None and data.dataset.selected is not None
    return model.design.names if has_selection else model.exog_names


def _merge_learners(learners: Any, has_least_squares: bool) -> dict[str, dict[str, Any]]:
    learners = learners or {}
    if not isinstance(learners, Mapping) or not all(
        isinstance(options, Mapping | None) or _is_user_estimator(options) for options in learners.values()
    ):
        raise GMEError(
            "learners must map each name to a dict of options, as in {'fading': {'memory': 0.8}}, to a "
            "function of a DataFrame, or to a scikit-learn estimator."
        )
    validate_names(
        "default learner", [name for name, options in learners.items() if options is None], DEFAULT_LEARNERS
    )
    defaults = DEFAULT_LEARNERS | ({} if has_least_squares else {"pooled OLS": None})
    merged = {
        str(name): dict(options) if isinstance(options, Mapping) else {"estimator": options}
        for name, options in {**defaults, **learners}.items()
        if options is not None
    }
    if not merged:
        raise GMEError("A study needs at least one learner.")
    return merged


def _read_truth(truth: Any, model: EntropyModel[Any, Any], samples: int) -> pd.DataFrame:
    """Return a row for each sample, and a column for each term whose truth is known."""
    names = _list_reported_terms(model)
    if callable(truth):
        truth = [truth(index) for index in range(samples)]
        truth = pd.DataFrame(truth) if isinstance(truth[0], Mapping | pd.Series) else truth
    elif isinstance(truth, Mapping | pd.Series):
        truth = pd.DataFrame(dict(truth), index=range(max(map(np.size, dict(truth).values()), default=1)))
    if isinstance(truth, pd.DataFrame) and not truth.columns.equals(pd.RangeIndex(len(names))):
        validate_names("term in truth", truth.columns, model.exog_names)
        names = [name for name in model.exog_names if name in truth.columns]
        truth = truth[names]
    values = np.atleast_2d(read_floats(truth, "truth"))
    if (
        not names
        or values.shape not in ((1, len(names)), (samples, len(names)))
        or not np.isfinite(values).all()
    ):
        raise GMEError(
            f"truth must be {len(names)} finite numbers, or a row of them for each of {samples} samples."
        )
    return pd.DataFrame(
        np.broadcast_to(values, (samples, len(names))), pd.RangeIndex(1, samples + 1), names, copy=True
    )
