"""The saved state of `GMEResults`."""

import pandas as pd

from gmeest.io.records import Converter, Schema
from gmeest.io.states.fits import FitCodec
from gmeest.regression.error_support import RowWiseErrors
from gmeest.regression.family import LinearFamily
from gmeest.regression.model import GCE, GME
from gmeest.regression.results import ErrorDiagnostics, RegressionStatistics

REGRESSION_STATISTICS_KEYS = "k_constant ssr tss"
ERROR_DIAGNOSTICS_KEYS = (
    "scale equation_count errors_at_bound error_points noise_weight is_calibrated noise_variance "
    "moment_multipliers cv_table"
)
REGRESSION_SCHEMAS: tuple[Schema | Converter, ...] = (
    Schema("linear_family", LinearFamily, "row_wise_errors absorbed"),
    Schema(
        "row_wise_errors", RowWiseErrors, "n_points common_support prior columns are_points has_row_prior"
    ),
    Schema("regression_statistics", RegressionStatistics, REGRESSION_STATISTICS_KEYS),
    Schema("error_diagnostics", ErrorDiagnostics, ERROR_DIAGNOSTICS_KEYS),
    Converter(
        "table",
        pd.DataFrame,
        lambda table: {"columns": table.to_dict("list")},
        lambda values: pd.DataFrame(values["columns"]),
    ),
)

_CODEC = FitCodec([GME, GCE], REGRESSION_SCHEMAS)
encode_state = _CODEC.encode_state
decode_state = _CODEC.decode_state
