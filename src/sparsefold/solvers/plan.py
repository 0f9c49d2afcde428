"""A plan, which lists an algorithm and its fallbacks, and the solver that executes one."""

import math
from typing import Any, NamedTuple

import numpy as np

from sparsefold.common.parallel import run_in_threads
from sparsefold.common.validation import Array
from sparsefold.solvers.algorithm import AlgorithmSpec
from sparsefold.solvers.estimates import Estimates
from sparsefold.solvers.problem import Problem

_PRECOMPILED: set[tuple[Any, ...]] = set()  # the sets of kernels that this process has loaded


class Stage(NamedTuple):
    """One step of a plan. The two thresholds apply to recovery algorithms after the first."""

    algorithm: AlgorithmSpec | Plan
    retry_error: float = -math.inf  # it runs on the signals whose error is not below this
    required_gain: float = 0.0  # its result is kept if its error is this many times smaller
    options: tuple[Any, ...] = ()  # constructor arguments after the problem
    is_in_place: bool = False  # if any signal qualifies, it updates the whole batch's estimates

    @property
    def key(self) -> tuple[Any, ...]:
        return self.algorithm, *self.options

    def create(self, problem: Problem, **arguments: Any) -> Any:
        """Instantiate the algorithm for `problem`."""
        assert not isinstance(self.algorithm, Plan)
        return self.algorithm.load_class()(problem, *self.options, **arguments)


class Plan(NamedTuple):
    """The primary algorithm, followed by its fallbacks and post-processing steps."""

    stages: tuple[Stage, ...]
    precompiled: tuple[Stage, ...] = ()  # stages that are usually all needed, so compiled up front

    @property
    def name(self) -> str:
        """The name of the primary algorithm."""
        return self.stages[0].algorithm.name


class PlanExecutor:
    """Runs the stages of a recovery plan.

    `instances` caches the algorithms by `Stage.key`. Executors for problems that differ
    only in the requested algorithm may share it.
    """

    def __init__(
        self, plan: Plan, problem: Problem, instances: dict[tuple[Any, ...], Any] | None = None
    ) -> None:
        self.plan, self.problem = plan, problem
        self.instances = {} if instances is None else instances

    def prepare(self) -> int | None:
        """Set up the primary algorithm before threads share it, and return its batch size."""
        if isinstance(nested := self.plan.stages[-1].algorithm, Plan):
            PlanExecutor(nested, self.problem, self.instances).prepare()
        key = self.problem.prior.is_complex, *(stage.algorithm for stage in self.plan.precompiled)
        if self.plan.precompiled and key not in _PRECOMPILED:
            self._precompile(self.plan.precompiled)
            _PRECOMPILED.add(key)
        return self._get_algorithm(self.plan.stages[0]).batch_size

    def solve(self, y: Array, side: Array | None, estimates: Estimates) -> None:
        """Fill `estimates`, as `RecoveryAlgorithm.solve` does."""
        primary, *fallbacks = self.plan.stages
        self._get_algorithm(primary).solve(y, side, estimates)
        for stage in fallbacks:
            if estimates.error.max() < stage.retry_error:
                continue
            if stage.is_in_place:
                self._get_algorithm(stage).solve(y, side, estimates)
            else:
                rows = np.flatnonzero(~(estimates.error < stage.retry_error))
                retried = self._run_stage(stage, y[rows], None if side is None else side[rows])
                if stage.required_gain:
                    is_better = retried.error < estimates.error[rows] / stage.required_gain
                    rows, retried = rows[is_better], retried.select(is_better)
                estimates.update(rows, retried)

    def _get_algorithm(self, stage: Stage) -> Any:
        if isinstance(stage.algorithm, Plan):
            return PlanExecutor(stage.algorithm, self.problem, self.instances)
        if stage.key not in self.instances:
            self.instances[stage.key] = stage.create(self.problem)
        return self.instances[stage.key]

    def _run_stage(self, stage: Stage, y: Array, side: Array | None) -> Estimates:
        width = self.problem.sensing.shape[1] * (self.problem.snapshot_count or 1)
        estimates = Estimates.allocate_for(np.zeros((len(y), width), y.dtype))
        self._get_algorithm(stage).solve(y, side, estimates)
        return estimates

    def _precompile(self, stages: tuple[Stage, ...]) -> None:
        """Run `stages` on one signal in parallel threads, which halves the first compile time."""
        operator = self.problem.dense
        y = operator.matrix.T[operator.factors > 0][:1].copy()
        side = np.ones((1, operator.shape[1]), y.dtype) if self.problem.prior.has_side else None
        for stage in stages:
            self._get_algorithm(stage)
        run_in_threads(lambda stage: self._run_stage(stage, y, side), stages)
