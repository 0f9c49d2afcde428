"""Upgrade the contents of a model file from an earlier format to the current one."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

# A `ModelFile`. A step reads the fields of its own format, so it does not depend on that class.
type FileContents = Any


def _upgrade_format_1(file: FileContents) -> FileContents:
    """Upgrade format 1, which stored the default solver as a trained network.

    The compiled solver uses none of those weights except the log-odds learned from example codes.
    """
    if file.job != "signals":
        return file
    removed_keys = ("passes", "doubt", "caution", "error_factor")
    settings = {key: value for key, value in file.settings.items() if key not in removed_keys}
    if not file.settings["passes"]:
        return replace(file, settings=settings)
    settings |= {"algorithm": "pursuit" if file.settings["doubt"] == 0 else "auto", "shared": {}}
    log_odds = [weight for name, weight in file.weights.items() if name.endswith(".log_odds")]
    kept_weights = {"log_odds": log_odds[0]} if log_odds else {}
    return replace(file, settings=settings, weights=kept_weights, graphs={})


def _upgrade_format_2(file: FileContents) -> FileContents:
    """Upgrade format 2 by adding the new names of two modules. Saved graphs use the old names."""
    if file.job != "signals":
        return file
    renamed_weights = {
        name.replace(old, new): weight
        for old, new in (("judge.", "error_estimator."), (".favour.", ".prior."))
        for name, weight in file.weights.items()
        if old in name
    }
    return replace(file, weights=file.weights | renamed_weights)


# STEPS[0] turns format 1 into format 2, and so on. A new setting with a default needs no step.
STEPS: list[Callable[[FileContents], FileContents]] = [_upgrade_format_1, _upgrade_format_2]


def get_format_version() -> int:
    return len(STEPS) + 1


def migrate_file(file: FileContents, version: int) -> FileContents:
    for step in STEPS[version - 1 :]:
        file = step(file)
    return file
