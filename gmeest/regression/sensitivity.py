"""How a regression depends on its supports and its noise weight."""

from gmeest.report.sensitivity import SensitivityTable


class Sensitivity(SensitivityTable):
    """A tidy DataFrame of a regression's refits, with a row for each ``setting``, ``value`` and ``term``.

    The other columns are ``estimate``; ``change``, from the fit's own estimate in its standard errors;
    ``normalized_entropy``, ``signal_entropy`` and ``noise_entropy``; and ``feasible``. Where the supports
    cannot hold the data, the numbers are NaN.
    """
