"""The saved state of `StudyResults`."""

import pandas as pd

from gmeest.io.records import State
from gmeest.learning.outcomes import StudyResults


def encode_state(results: StudyResults) -> State:
    return {
        "table": {name: column.to_numpy() for name, column in results.table.items()},
        "reps": results.reps,
        "alpha": results._alpha,
        "header": results._header,
    }


def decode_state(state: State) -> StudyResults:
    return StudyResults(pd.DataFrame(state["table"]), state["reps"], state["alpha"], state["header"])
