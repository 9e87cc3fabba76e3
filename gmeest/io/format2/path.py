"""Format 2 to format 3 for the kind ``path``, whose settings have the options that its fits lack."""

from importlib import import_module

from gmeest.io.format2.records import State


def migrate_state(state: State) -> State:
    """Convert each fit of each chain."""
    chains = [_convert_chain(chain, state["kind"], state["settings"]) for chain in state["chains"]]
    return state | {"chains": chains}


def _convert_chain(chain: State, kind: str, settings: State) -> State:
    upgrade_fit = import_module(f"{__package__}.{kind}").migrate_state
    fits: list[State] = []
    for saved_fit in chain["fits"]:
        fit = upgrade_fit(saved_fit, fits[-1] if fits else None)
        options = fit["record"]["options"]
        if options["cov_type"].lower() == settings["cov_type"].lower():
            options["cov_kwds"] = settings["cov_kwds"]
        if saved_fit["model"]["memory"] is None:
            options["memory"] = chain["memory"]
        fit["definition"]["schema"]["missing"] = settings["options"].get("missing", "drop")
        fits.append(fit)
    return chain | {"fits": fits}
