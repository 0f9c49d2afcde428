"""A solver for sparse signals: a compiled algorithm, or a trained network of fixed depth."""

from dataclasses import replace
from functools import cached_property, partial
from threading import Lock
from typing import TYPE_CHECKING, Any

import numpy as np

from sparsefold.common.validation import Array
from sparsefold.files.model_file import ModelFile
from sparsefold.priors.groups import Groups
from sparsefold.priors.penalty import create_penalty
from sparsefold.priors.prior import Prior
from sparsefold.signals.formulation import Formulation
from sparsefold.signals.settings import Settings
from sparsefold.signals.solver import Solver, SolverBackend
from sparsefold.solvers.estimates import Estimates
from sparsefold.solvers.plan import PlanExecutor
from sparsefold.solvers.planner import NETWORK, plan_solver, require_supported
from sparsefold.solvers.problem import Problem, Task

if TYPE_CHECKING:  # it imports PyTorch
    from sparsefold.signals.networks import SolverNetwork

AUTOMATIC = "auto"  # the `settings.algorithm` that leaves the choice to the planner


class SparseSolver(Solver):
    def __init__(self, file: ModelFile) -> None:
        super().__init__(file)
        self._backends: dict[tuple[str | None, int | None], SolverBackend] = {}
        self._backend_lock = Lock()
        self._algorithms: dict[tuple[Any, ...], Any] = {}  # the instances for `problem`

    @cached_property
    def formulation(self) -> Formulation:
        return Formulation(self.sensing, self.file.operators.get("basis"), self.settings)

    @cached_property
    def problem(self) -> Problem:
        """The reformulated problem that the algorithms solve."""
        settings, weights, formulation = self.settings, self.file.weights, self.formulation
        groups = Groups(weights["groups"]) if "groups" in weights else None
        prior = Prior(
            create_penalty(settings.nonnegative and not formulation.basis, groups),
            is_complex=settings.complex,
            has_side=settings.side and self.side_width == self.matrix.shape[1],
            density=settings.density,
            log_odds=weights.get("log_odds"),
            noise=settings.known_noise,
            sign_guessed=settings.sign_guessed,
        )
        return Problem(
            Task.RECOVER if settings.algorithm else Task.NETWORK,
            formulation.sensing,
            prior,
            algorithm=self._requested_algorithm,
            wavelet=formulation.wavelet,
            has_basis="basis" in self.file.operators,
            sum_to_one=settings.sum_to_one,
            is_real_form=formulation.is_real_form,
        )

    @property
    def _requested_algorithm(self) -> str | None:
        return None if self.settings.algorithm == AUTOMATIC else self.settings.algorithm

    @property
    def _network_settings(self) -> Settings:
        return replace(self.settings, side=self.problem.prior.has_side)

    def replace_settings(self, **changes: Any) -> SparseSolver:
        """Return a copy that shares this solver's factorisations.

        `changes` may set `algorithm`, `known_noise`, and the fields that only record results.
        """
        solver = SparseSolver(replace(self.file, settings=self.file.settings | changes))
        if "formulation" in vars(self):
            solver.formulation = self.formulation
        if "problem" in vars(self):
            prior = replace(self.problem.prior, noise=solver.settings.known_noise)
            algorithm = solver._requested_algorithm
            solver.problem = self.problem.replace_options(prior=prior, algorithm=algorithm)
        if solver.settings.known_noise == self.settings.known_noise:
            solver._algorithms = self._algorithms
        return solver

    def resolve_algorithm(self) -> SparseSolver:
        """Return a copy whose `settings.algorithm` is the planner's choice, ready to solve."""
        solver = self.replace_settings(algorithm=plan_solver(self.problem).name)
        if not self.problem.is_matrix:  # setting up the algorithm validates the operator
            solver._get_backend(None, None)
        return solver

    def _build_network(self) -> SolverNetwork:
        from sparsefold.signals.networks import build_network

        require_supported(self.problem, "cpu")
        matrix, log_odds = np.asarray(self.problem.sensing), self.problem.prior.log_odds
        return build_network(matrix, self._network_settings, log_odds)

    def _get_exportable_file(self) -> ModelFile:
        if not self.settings.algorithm:
            return self.file
        from sparsefold.signals.networks import trace_network

        require_supported(self.problem.replace_options(task=Task.EXPORT))
        return trace_network(
            self.network(), np.asarray(self.problem.sensing), self._network_settings
        )

    def _get_backend(self, device: str | None, snapshots: int | None) -> SolverBackend:
        with self._backend_lock:
            if (device, snapshots) not in self._backends:
                backend = self._create_backend(device, snapshots)
                if snapshots:  # only the latest snapshot count is cached, which bounds the memory
                    self._backends = {key: v for key, v in self._backends.items() if not key[1]}
                self._backends[device, snapshots] = backend
            return self._backends[device, snapshots]

    def _create_backend(self, device: str | None, snapshot_count: int | None) -> SolverBackend:
        problem, algorithms = self.problem, self._algorithms
        if snapshot_count:
            problem = replace(problem, snapshot_count=snapshot_count, algorithm=None)
            algorithms = {}
        plan = plan_solver(problem, device)
        if plan.stages[0].algorithm is NETWORK:
            from sparsefold.signals.network_runner import NetworkRunner

            get_engine, is_cpu = partial(self._get_engine, device=device), device in (None, "cpu")
            runner = NetworkRunner(problem, self._network_settings, get_engine, is_cpu)
            algorithms = algorithms | {plan.stages[0].key: runner}
        executor = PlanExecutor(plan, problem, algorithms)
        formulation = self.formulation
        m, coefficient_count = self.matrix.shape[0], problem.sensing.shape[1]

        def solve(y: Array, side: Array | None, estimates: Estimates) -> None:
            side = side if problem.prior.has_side else None
            if formulation.is_identity:
                executor.solve(y, side, estimates)
                return
            side = None if side is None else formulation.transform_side(side)
            y = formulation.transform_measurements(y.reshape(-1, m)).reshape(len(y), -1)
            shape = len(y), (snapshot_count or 1) * coefficient_count
            coefficients = np.zeros(shape, estimates.x.dtype)
            executor.solve(y, side, estimates._replace(x=coefficients))
            x = formulation.synthesize_signals(coefficients.reshape(-1, coefficient_count))
            estimates.x[:] = x.reshape(estimates.x.shape)

        return SolverBackend(solve, executor.prepare())
