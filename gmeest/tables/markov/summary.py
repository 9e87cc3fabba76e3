"""The summary of `MarkovResults`."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from gmeest.report.summary import Summary, Table, format_cells, format_number
from gmeest.tables.labels import format_label

if TYPE_CHECKING:
    from gmeest.tables.markov.results import MarkovResults


def build_summary(results: "MarkovResults", alpha: float) -> Summary:
    """Return the summary, with intervals of the level 1 - ``alpha``."""
    moves: dict[str, Any] = {"probability": results._params}
    if results.cov_type != "none":
        lower, upper = results.conf_int(alpha).to_numpy().T
        moves |= {
            "std err": results._compute_standard_errors(),
            f"[{alpha / 2:g}": lower,
            f"{1 - alpha / 2:g}]": upper,
        }
    elif results._observed is not None:
        moves |= {f"{side} bound": limits for side, limits in results.bounds.items()}
    prior = results._transition.prior
    tables = [
        _format_table(results._names, moves | {"prior": prior[prior > 0], "shrinkage": results.shrinkage})
    ]
    if results._effects is not None:
        tests = results.exog_tests
        tables += [
            results.get_margeff().coefficient_table(alpha, title="Average marginal effects"),
            Table(
                tests.index,
                {
                    "log Bayes factor": tests["log_bayes_factor"].tolist(),
                    "p value": format_cells(tests["pvalue"], "{:.3f}".format),
                },
                "Tests of no effect",
            ),
        ]
    origins = {"norm. entropy": results.normalized_entropy}
    if (steady_state := results.steady_state) is not None:
        origins["steady state"] = steady_state
    tables += [
        _format_table(list(map(format_label, results._transition.origins)), origins),
        _format_table(results.information.index, {"information added": results.information}),
    ]
    return Summary("Markov GCE Results", *_list_fields(results), tables, _list_notes(results))


def _format_table(row_names: Sequence[str], columns: Mapping[str, Any]) -> Table:
    return Table(row_names, {name: format_cells(values, "{:.4f}".format) for name, values in columns.items()})


def _list_fields(results: "MarkovResults") -> tuple[list[tuple[str, str]], list[tuple[str, str]]]:
    options = results._options
    support = options.error_support
    left = [("Districts:" if options.is_districts else "Pairs of periods:", str(results.nobs))]
    products = results._transition.products
    if earlier_count := round(sum(part.row_count for part in products.values()) - results.nobs, 1):
        left.append(("Earlier rows:", f"{earlier_count:.12g}"))
    if list(products) != [1.0]:
        unit = f" {options.time_unit}s" if options.time_unit in ("day", "month") else ""
        left.append(("Step length:", f"{options.step_length:g}{unit}"))
    errors = "multinomial" if options.closed_panel else "normal"
    if support is not None:
        errors = f"on ({support.min():g}, {support.max():g})"
    left += [
        ("Dropped:", str(results.n_dropped)),
        ("Allowed moves:", str(len(results.params))),
        ("Errors:", "local flows" if results.cov_type == "none" else errors),
    ]
    right = [
        ("Prior:", options.prior_name),
        ("Prior weight:", f"{results.prior_weight:g}"),
        ("Root mean squared error:", format_number(results._statistics.rmse)),
        ("Information gain:", format_number(results.information_gain)),
    ]
    if options.pool_size is not None:
        right.append(("Pool size:", f"{options.pool_size:.12g}"))
    if (test := results.constancy_test) is not None:
        right.append(("Constancy test, p value:", f"{test['pvalue']:.3f}"))
    return left, right


def _list_notes(results: "MarkovResults") -> list[str]:
    options = results._options
    notes = [
        "Shrinkage is the change in an estimate per unit change in its prior: near 1, the prior decides."
    ]
    if options.constraints:
        notes.append(f"Constraints: {'; '.join(options.constraints)}.")
    if list(results._transition.products) != [1.0]:
        notes.append(
            "The probabilities are for the step length above. Other steps are powers of their matrix."
        )
    if (test := results.constancy_test) is not None and test["pvalue"] < 0.05:
        notes.append("The probabilities appear to change over time. Model that change with exog.")
    if results.cov_type == "none":
        notes.append(
            "Each row has its own flows, so there are no standard errors. The bounds are Duncan and Davis's, "
            "which hold without a model."
        )
    elif results.uncertainty.bias_aware:
        notes.append("Standard errors allow for aggregation bias, which more districts do not reduce.")
    elif options.is_districts:
        notes.append(
            "Standard errors ignore aggregation bias. They are too small if a district's probabilities vary "
            "with its shares before."
        )
    return notes
