"""Begin a chain from a formula."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from gmeest.base.error_support import is_row_wise
from gmeest.base.model import EntropyModel
from gmeest.base.options import read_memory
from gmeest.base.support_results import SupportResults
from gmeest.data.environment import get_caller_environment
from gmeest.data.frames import to_frame
from gmeest.data.rows import RowSelection
from gmeest.data.splitting import SamplePartition, is_column_spec, is_single_table, split_samples
from gmeest.errors import GMEError, collect_warnings
from gmeest.learning.chains import PathState
from gmeest.learning.model_classes import select_model_class
from gmeest.learning.path import LearningPath
from gmeest.learning.steps import PathSettings
from gmeest.sequential.options import FitOptions

_FIT_OPTIONS = ("method", "use_t", "bias_aware")
_DEFAULT_OPTIONS = FitOptions(None, "asymptotic", {}, use_t=None, bias_aware=True, memory=1.0)

_FieldPath: TypeAlias = tuple[str, ...]


def learn(
    formula: Any,
    data: Any,
    by: Any = None,
    memory: float | str | None = None,
    selection: str | None = None,
    prior: Any = None,
    keep_data: bool | None = None,
    cov_type: str | None = None,
    cov_kwds: Mapping[str, Any] | None = None,
    *,
    model: type | None = None,
    progress: bool = True,
    eval_env: Any = None,
    **model_options: Any,
) -> LearningPath:
    """Fit one sample after another, each with the last posterior as its prior.

    Parameters
    ----------
    formula : str, or whatever the model's ``from_formula`` takes
        Terms such as lags see a whole frame, before ``by`` or ``subset`` cuts it.
    data : DataFrame, an iterable or dict of them, or a Dask DataFrame
        An iterable is read one frame at a time, and a Dask DataFrame one partition at a time.
    by : str, list of str, array_like or pandas.Grouper, optional
        What splits a frame into samples. They are taken in sorted order, or in a category's own.
    memory : float or "auto", optional
        1, the default, keeps all that earlier samples said, and ends at the fit to all rows. 0 is Bernardini
        Papalia's Eq. 8. Values between forget geometrically, which suits coefficients that drift. ``"auto"``
        gives each coefficient its own rate of drift, zero included, and estimates its present value. Labels
        that are increasing numbers, dates or periods then give the time between samples.
    selection : str, optional
        A selection equation, which makes the model a `SampleSelectionGME`.
    prior : optional
        The first sample's prior, as in `GCE`. Earlier results, or a path, continue their chain and its model.
        Their ``memory``, fit options and a path's ``keep_data`` are then the defaults.
    keep_data : bool, optional
        Whether each fit keeps its rows, as resampling needs. The default is yes for one frame, and no for
        several.
    cov_type, cov_kwds
        As in `GME.fit`. The jackknife and the bootstrap redraw every sample, and repeat the whole chain.
        Under ``memory="auto"`` the matching sandwich replaces them.
    model : class, optional
        The family, such as `ChoiceGME`. The default is linear regression.
    progress : bool
        Whether a run of more than a few seconds counts its samples on standard error.
    eval_env : int or mapping, optional
        As in `GME.from_formula`.
    **model_options
        Those of the model, and ``subset``, ``method``, ``use_t`` and ``bias_aware``.

    Returns
    -------
    LearningPath

    Examples
    --------
    >>> path = gmeest.learn("kids ~ educ + age", gmeest.datasets.load("fertil1"), by="year")
    >>> path.params["educ"].round(2).tolist()[-3:]
    [-0.09, -0.11, -0.13]
    >>> bool(path.stability_test().pvalue < 0.01)
    True
    """
    environment = get_caller_environment(eval_env)
    if isinstance(prior, LearningPath):
        memory = prior.settings.memory if memory is None else memory
        keep_data = prior.settings.keep_data if keep_data is None else keep_data
        prior = prior.results[-1]
    previous = prior if isinstance(prior, SupportResults) else None
    previous_options = _DEFAULT_OPTIONS if previous is None else previous.fit_options
    memory = read_memory(previous_options.memory if memory is None else memory)
    cov_type = previous_options.cov_type if cov_type is None else cov_type
    cov_kwds = dict(previous_options.merge_keywords({"cov_type": cov_type, "cov_kwds": cov_kwds})["cov_kwds"])
    options = {
        name: value for name, value in (("selection", selection), ("prior", prior)) if value is not None
    }
    options |= model_options
    model_class = select_model_class(model, options)
    subset = options.pop("subset", None)
    if is_single_table(data):
        rows = RowSelection.from_frame(to_frame(data)).subset(subset)
        data = _move_arrays_to_columns(rows, model_class.family_class.row_options, options, cov_kwds)
        subset = rows.mask
        keep_data = keep_data is None or keep_data
    elif subset is not None:
        raise GMEError("subset needs one frame. Filter each of several before it is given.")
    update_options = {name: options.pop(name) for name in _FIT_OPTIONS if name in options}
    if "missing" in options:
        update_options["missing"] = options["missing"]
    if previous is not None:
        array_weights = previous.model.definition.schema.array_weights
        update_options |= {name: options.pop(name) for name in array_weights if name in options}
    settings = PathSettings(
        by if is_column_spec(by) else None, memory, bool(keep_data), cov_type, cov_kwds, update_options
    )

    def build_first_model(part: SamplePartition) -> EntropyModel[Any, Any]:
        def build_model(model_options: Mapping[str, Any]) -> EntropyModel[Any, Any]:
            return model_class.from_formula(
                formula, part.frame, subset=part.mask, eval_env=environment, **model_options
            )

        if previous is not None:
            _validate_unchanged_options(build_model, options, previous.model)
        return build_model(options)

    return LearningPath(
        PathState(settings).add_samples(
            split_samples(data, by, subset), progress, build_first_model, previous
        )
    )


def _validate_unchanged_options(
    build_model: Callable[[Mapping[str, Any]], EntropyModel[Any, Any]],
    options: Mapping[str, Any],
    previous_model: EntropyModel[Any, Any],
) -> None:
    """Raise unless each option repeats the previous model's. Omitting one shows which fields it sets."""
    with collect_warnings():
        values = _flatten_options(build_model(options))
        previous_values = _flatten_options(previous_model)
        for name in sorted(options.keys() - {"prior"}):
            default_values = values
            with suppress(GMEError):
                default_values = _flatten_options(
                    build_model({key: value for key, value in options.items() if key != name})
                )
            for path, value in values.items():
                is_set = path[-1] == name or not np.array_equal(value, default_values.get(path, ()))
                if is_set and not np.array_equal(value, previous_values.get(path, ())):
                    raise GMEError(
                        f"With earlier results as prior, learn continues their model, but {name} differs."
                    )


def _flatten_options(model: EntropyModel[Any, Any]) -> dict[_FieldPath, Any]:
    definition = model.definition
    options = {
        "estimator": type(definition.estimator).__name__,
        "estimator_options": definition.estimator,
        "family_options": definition.schema.family,
        "row_columns": definition.schema.row_columns,
        "constraints": {"linear": definition.constraints.texts, "convex": len(definition.constraints.convex)},
    }
    return dict(_iterate_leaves(options))


def _iterate_leaves(value: Any, path: _FieldPath = ()) -> Iterator[tuple[_FieldPath, Any]]:
    if is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in fields(value)}
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _iterate_leaves(item, (*path, key))
    else:
        yield path, value


def _move_arrays_to_columns(
    rows: RowSelection, option_names: tuple[str, ...], options: dict[str, Any], cov_kwds: dict[str, Any]
) -> pd.DataFrame:
    """Return the frame with row-wise arrays as columns, and replace them in the dicts by those names."""
    frame = to_frame(rows.frame).copy(deep=False)
    candidates = [(options, name) for name in option_names if name != "error_prior"]
    for keywords, name in [*candidates, (cov_kwds, "groups"), (cov_kwds, "time")]:
        value: Any = keywords.get(name)
        if name == "error_support":
            has_rows = (
                options.get("form") != "moment" and is_row_wise(value, rows.size) and len(value) == rows.size
            )
        elif isinstance(value, list | tuple):
            has_rows = len(value) in (rows.size, rows.count)
        else:
            has_rows = bool(getattr(value, "shape", ()))
        if not has_rows:
            continue
        table = pd.DataFrame(rows.match(value, name)).set_axis(rows.take(np.arange(rows.size)))
        columns = (
            [f"{name} {index}" for index in range(table.shape[1])] if table.shape[1] > 1 else [f"({name})"]
        )
        for column, (_, values) in zip(columns, table.reindex(range(rows.size)).items(), strict=True):
            frame[column] = values.array
        keywords[name] = columns if len(columns) > 1 else columns[0]
    return frame
