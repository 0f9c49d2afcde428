"""Fit each type of decoder to the examples, and select the best on the held-out examples."""

import math
import time
import warnings
from dataclasses import asdict, replace
from functools import cached_property, reduce
from typing import Any, NamedTuple

import numpy as np

from sparsefold.common.extras import MissingExtraError, report_missing_extras
from sparsefold.common.metrics import convert_to_decibels
from sparsefold.common.validation import Array
from sparsefold.files.model_file import ModelFile
from sparsefold.signals.learned import calibration, decoder, denoiser, linear, mixture
from sparsefold.signals.learned.arrays import Weights, add_prefix, compute_energies
from sparsefold.signals.learned.decoder import Expert
from sparsefold.signals.learned.examples import FOLD_COUNT, Examples
from sparsefold.signals.settings import Settings

MAX_HELD_OUT = 3000  # examples; bounds the scoring time
CROSS_VALIDATION_LIMIT = 600  # with fewer examples and inputs, ridges are tuned on every fold
MIN_NETWORK_WINDOWS = 100  # distinct training windows that a network needs
MIN_IMPROVEMENT_DB = 0.15  # by which a decoder must improve on a simpler one
MIN_STANDARD_ERRORS = 1.5  # the significance that this improvement needs
EXACT_DB = -100.0  # a linear decoder with a lower NMSE leaves only rounding error
TIME_BUDGET_SECONDS = 82.0  # for a whole fit; a slow machine trains for fewer steps
LESITA_LAYERS = 7  # as in the paper


class Candidate(NamedTuple):
    decoder_type: str
    weights: Weights
    errors: Array  # squared, of each held-out example, in standard units

    def is_significantly_better(self, other: Candidate) -> bool:
        """Test for a significant improvement, on bounded relative differences per example."""
        totals = other.errors + self.errors + other.errors.mean()
        differences = (other.errors - self.errors) / totals
        standard_error = differences.std() / math.sqrt(len(differences))
        is_significant = differences.mean() > MIN_STANDARD_ERRORS * standard_error
        return bool(is_significant) and self.is_better(other)

    def is_better(self, other: Candidate) -> bool:
        return bool(other.errors.sum() > 10 ** (MIN_IMPROVEMENT_DB / 10) * self.errors.sum())


class ExpertSelection:
    """Selects among decoders with the same inputs. Candidates are added simplest first."""

    def __init__(self, examples: Examples) -> None:
        self.examples, self.split = examples, examples.split()
        self.held_out = self.split[1].get_batch(MAX_HELD_OUT)
        moments = linear.Moments(self.split[0])
        folds = [(moments, self.held_out)]
        if (
            max(len(examples.rows), len(moments.cross)) < CROSS_VALIDATION_LIMIT
            and examples.shift_count == 1
        ):
            splits = map(examples.split, range(FOLD_COUNT))
            folds = [
                (linear.Moments(training), held_out.get_batch(MAX_HELD_OUT))
                for training, held_out in splits
            ]
        self.ridges = linear.select_ridges(folds)
        self.linear, self.candidates = moments.compute_weights(self.ridges), list[Candidate]()
        self.add_candidate("linear", self.linear)

    def _score_candidate(
        self, decoder_type: str, weights: Weights, expert: Expert | None = None
    ) -> Candidate:
        x, _ = (expert or decoder.create_expert(decoder_type, weights))(*self.held_out[:2])
        errors = compute_energies(x - self.held_out.x)[:, 0].astype(float)
        return Candidate(decoder_type, weights, np.nan_to_num(errors, nan=1e100, posinf=1e100))

    def add_candidate(
        self, decoder_type: str, weights: Weights, expert: Expert | None = None
    ) -> None:
        self.candidates.append(self._score_candidate(decoder_type, weights, expert))

    def add_mixture(self) -> None:
        mixtures = mixture.fit_mixtures(self.split[0], self.linear)
        candidates = {size: self._score_candidate("mixture", weights) for size, weights in mixtures}
        if candidates:
            self.mixture_size = min(candidates, key=lambda size: candidates[size].errors.sum())
            self.candidates.append(candidates[self.mixture_size])

    @property
    def best(self) -> Candidate:
        return reduce(
            lambda best, other: other if other.is_significantly_better(best) else best,
            self.candidates,
        )

    @cached_property
    def final_linear(self) -> Weights:
        return linear.Moments(self.examples).compute_weights(self.ridges)

    def fit_final_weights(self) -> Weights:
        """Return the best decoder's weights, refitted to all examples unless it is a network."""
        if self.best.decoder_type == "mixture":
            mixtures = mixture.fit_mixtures(self.examples, self.final_linear, self.mixture_size)
            return next(mixtures)[1]
        return self.final_linear if self.best.decoder_type == "linear" else self.best.weights


class DecoderSelection:
    """Selects the blind and the sided expert, and builds the model file.

    `options` holds steps, minutes, learning_rate and further fields of `TrainingConfig`.
    """

    def __init__(self, examples: Examples, options: dict[str, Any]) -> None:
        self.examples, self.options, self.start_time = examples, options, time.monotonic()
        self.selections = {"blind": ExpertSelection(examples.remove_side())}
        if examples.side.size:
            self.selections["sided"] = ExpertSelection(examples)
        self.primary = list(self.selections.values())[-1]

    @cached_property
    def _held_out_energy(self) -> float:
        standardizer = self.examples.standardizer
        return float(
            compute_energies(self.primary.held_out.x + standardizer.mean / standardizer.scale).sum()
        )

    def compute_nmse_db(self, errors: Array) -> float:
        return round(convert_to_decibels(errors.sum() / self._held_out_energy), 1)

    @property
    def scores(self) -> dict[str, float]:
        """Each decoder's NMSE on the held-out examples, in dB."""
        suffixes = {"blind": "", "sided": " with side"}
        return {
            candidate.decoder_type + suffixes[name]: self.compute_nmse_db(candidate.errors)
            for name, selection in self.selections.items()
            for candidate in selection.candidates
        }

    def _get_timed_options(self) -> dict[str, Any]:
        """Add a `deadline`. The work after training takes about half as long as that before it."""
        remaining_seconds = TIME_BUDGET_SECONDS - 1.5 * (time.monotonic() - self.start_time)
        return self.options | {"deadline": max(remaining_seconds, TIME_BUDGET_SECONDS / 4)}

    def add_candidates(self, layers: int | None) -> None:
        if self.compute_nmse_db(self.selections["blind"].best.errors) < EXACT_DB:
            return
        for selection in self.selections.values():
            selection.add_mixture()
        training = self.selections["blind"].split[0]
        window_count = len(training.rows) * training.shift_count
        if window_count < MIN_NETWORK_WINDOWS or self.options["steps"] == 0:
            return
        try:
            with report_missing_extras():
                from sparsefold.signals.learned.training import train_networks
        except MissingExtraError as error:
            if layers or self.options["steps"] or self.options["minutes"]:
                raise
            warnings.warn(
                f"fit left out the network, usually its best decoder: {error}", stacklevel=2
            )
            return
        jobs = {
            name: (selection.split, selection.linear) for name, selection in self.selections.items()
        }
        for name, weights in train_networks(jobs, layers, **self._get_timed_options()).items():
            self.selections[name].add_candidate("network", weights)

    @property
    def best(self) -> Candidate:
        """The best candidate. The gate can disable a sided one, so its gain is not tested."""
        blind, primary = self.selections["blind"].best, self.primary.best
        return primary if primary.is_better(blind) else blind

    def build_best_file(self, settings: Settings) -> ModelFile:
        selections = dict(self.selections)
        if self.best is selections["blind"].best:
            selections.pop("sided", None)
        decoder_types = {
            name: selection.best.decoder_type for name, selection in selections.items()
        }
        experts = {
            name: decoder.create_expert(*selection.best[:2])
            for name, selection in selections.items()
        }
        weights = self._fit_shared_weights(experts)
        for name, selection in selections.items():
            weights |= add_prefix(selection.fit_final_weights(), name)
        if decoder_types["blind"] != "network":  # the features use the refitted linear decoder
            weights["linear_gain"] = weights["blind_gain"]
        settings = self._update_settings(settings, decoder_types, self.best)
        if "network" not in decoder_types.values():
            return ModelFile("signals", asdict(settings) | {"shared": {}}, weights, {})
        from sparsefold.signals.learned.modules import trace_decoder

        return trace_decoder(weights, settings)

    def build_lesita_file(self, settings: Settings, layers: int | None) -> ModelFile:
        from sparsefold.signals.learned import modules, training

        layers, blind = layers or LESITA_LAYERS, self.selections["blind"].linear
        expert, lesita_weights = training.train_lesita(
            self.primary.split, blind, layers, **self._get_timed_options()
        )
        self.primary.add_candidate("lesita", {}, expert)
        settings = self._update_settings(settings, {"sided": "lesita"}, self.primary.candidates[-1])
        weights = self._fit_shared_weights({"sided": expert})
        weights |= {f"lesita.{name}": weight for name, weight in lesita_weights.items()}
        return modules.trace_decoder(weights, replace(settings, layers=layers))

    def _update_settings(
        self, settings: Settings, decoder_types: dict[str, str], best: Candidate
    ) -> Settings:
        return replace(
            settings,
            layers=len(best.weights.get("gains", [0])),
            algorithm=best.decoder_type,
            experts=decoder_types,
            candidates=settings.candidates or self.scores,
            validation_db=self.compute_nmse_db(best.errors),
        )

    def _fit_shared_weights(self, experts: dict[str, Expert]) -> dict[str, Array]:
        blind, standardizer = self.selections["blind"], self.examples.standardizer
        training, held_out = (self.primary if "sided" in experts else blind).split
        weights = calibration.fit_feature_weights(training, blind.linear)
        weights |= calibration.calibrate(weights, experts, held_out)
        weights |= add_prefix(denoiser.fit_denoiser(*blind.split), "denoiser")
        weights |= {
            "y_mean": standardizer.matrix @ standardizer.mean,
            "mean": standardizer.mean / standardizer.scale,
        }
        if "sided" in experts:
            weights |= {"side_mean": standardizer.side_mean, "to_side": standardizer.to_side}
        return weights | {"scale": np.array([standardizer.scale])}
