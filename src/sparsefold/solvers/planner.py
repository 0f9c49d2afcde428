"""The planner: the only module that maps a problem to algorithms, or refuses it.

To add an algorithm, implement `Algorithm`, name it in an `AlgorithmSpec`, and add a `Rule` to
`RULES`. To support a combination of options, also remove its row from `REFUSALS`.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from sparsefold.common.validation import Array, InputError
from sparsefold.operators.base import LinearOperator
from sparsefold.operators.dense import MAX_GRAM_COLUMNS
from sparsefold.priors.penalty import Penalty
from sparsefold.solvers.algorithm import AlgorithmSpec
from sparsefold.solvers.estimates import MAX_OK_ERROR, Estimates, compute_recovery_rate
from sparsefold.solvers.method_names import CLASSICAL_METHODS, DEFAULT_METHOD, SIDE_METHODS
from sparsefold.solvers.plan import Plan, PlanExecutor, Stage
from sparsefold.solvers.problem import Problem, SolveCall, Task
from sparsefold.solvers.pursuit_parameters import (
    MAX_SUPPORT_RATIO,
    RETRY_ERROR_SMALL_PROBLEM,
    SMALL_PROBLEM_COLUMNS,
)
from sparsefold.solvers.vamp_parameters import MAX_LAYERS

SPARSE_VAMP = AlgorithmSpec("sparse-vamp", "kernels.sparse_vamp:SparseVamp")
VAMP = AlgorithmSpec("vamp", "kernels.vamp:Vamp")
PURSUIT = AlgorithmSpec("pursuit", "kernels.pursuit:Pursuit")
GROUP_PURSUIT = AlgorithmSpec("group-pursuit", "kernels.group_pursuit:GroupPursuit")
DECONVOLUTION = AlgorithmSpec("deconvolution", "kernels.deconvolution:Deconvolution")
SHRINKAGE = AlgorithmSpec("shrinkage", "portable.shrinkage:Shrinkage")
NETWORK = AlgorithmSpec("network", "algorithm:RecoveryAlgorithm")  # the caller supplies it
DIVERGENCE_REPAIR = AlgorithmSpec(
    "divergence-repair", "portable.divergence_repair:DivergenceRepair"
)
LEAST_SQUARES = AlgorithmSpec("least-squares", "portable.least_squares:LeastSquaresRefinement")
ERROR_NORMALIZATION = AlgorithmSpec(
    "error-normalization", "portable.error_normalization:ErrorNormalization"
)
SIGNED_RETRY = AlgorithmSpec("signed-retry", "planner:SignedRetry")
COORDINATE_DESCENT = AlgorithmSpec(
    "coordinate-descent", "kernels.coordinate_descent:CoordinateDescent"
)
ACTIVE_SET = AlgorithmSpec("active-set", "kernels.active_set:ActiveSet")
ADMM = AlgorithmSpec("admm", "portable.admm:Admm")
BLOCK_DESCENT = AlgorithmSpec("block-descent", "kernels.block_descent:BlockDescent")
FISTA = AlgorithmSpec("fista", "portable.fista:Fista")
OMP = AlgorithmSpec("omp", "kernels.omp:Omp")

MAX_DENSIFIED_ENTRIES = 2**20  # an operator up to this size (8 MB) is solved as a matrix
MIN_VAMP_RANK = 16  # VAMP's averages need about this many singular values
MAX_TYPICAL_COSINE = 0.3  # for VAMP, of the median column with its nearest neighbour
MAX_TYPICAL_COSINE_SKETCH = 0.55  # the same for sparse VAMP, which tolerates a sparse matrix
MAX_DESCENT_COHERENCE = 0.5  # below this, coordinate descent is faster than the active-set method
LAYERS_BEFORE_PURSUIT = 40  # VAMP's limit where pursuit retries its failures
RETRY_ERROR_SKETCH = 0.1  # above this error on a sparse matrix, pursuit does better than VAMP
RETRY_ERROR_SIGN = 0.02  # below this error, x has no significant negative entries
SIGNED_GAIN = 1.5  # the error ratio by which a signed result must beat a non-negative one
PURSUIT_GAIN = 2.0  # the same for pursuit over VAMP, where VAMP uses more of the prior
MIN_GROUP_VAMP_ROWS = 32  # with fewer measurements, VAMP's error estimate for groups is unreliable
MIN_RECOVERY_RATE = 0.8  # of simulated signals; below it, `revise_plan` tries pursuit
MIN_RATE_GAIN = 0.25  # the increase in that rate for which it switches to pursuit
MAX_REVISION_ENTRIES = 1_000_000  # of A; pursuit is too slow to replace VAMP on a larger matrix
MIN_EXPORT_RECOVERY_RATE = 0.75  # of easy signals, by VAMP alone
MIN_DECODER_EXAMPLES = 10  # fewer cannot be split into training and validation sets
MAX_DECODER_ENTRIES = 10_000_000  # of A; the SVD of a matrix this large takes seconds


class Refusal(NamedTuple):
    """An unsupported combination. `message` may use the field {problem}."""

    name: str
    applies: Callable[[Problem, str | None], object]
    message: str


class Rule(NamedTuple):
    """An algorithm, when to prefer it to the rules after it, and how to complete its plan."""

    algorithm: AlgorithmSpec
    is_preferred: Callable[[Problem], object] = lambda problem: True
    build_plan: Callable[[Problem, Stage], Plan] = lambda problem, primary: Plan((primary,))

    def supports(self, problem: Problem) -> bool:
        return self.algorithm.load_class().supports(problem)


def plan_solver(problem: Problem, device: str | None = None) -> Plan:
    """Return the algorithm for `problem` on `device` (None for the kernels), with its fallbacks.

    Raise InputError if the combination is not supported.
    """
    require_supported(problem, device)
    if problem.task is Task.NETWORK or problem.task is Task.EXPORT:
        return Plan((Stage(NETWORK),))
    rule = _select_rule(problem)
    plan = rule.build_plan(problem, Stage(rule.algorithm))
    if device is None or rule.algorithm is PURSUIT:  # pursuit has no network form
        return plan
    return Plan((Stage(NETWORK), Stage(plan, _get_network_retry_error(problem))))


def plan_fit(problem: Problem) -> tuple[Task, ...]:
    """Return the types of solver that `fit` builds. If there are two, the examples decide.

    Raise InputError if the combination is not supported.
    """
    require_supported(problem)
    tasks = _select_fit_tasks(problem)
    if tasks[-1] is not Task.RECOVER:  # that task is checked after its reformulation
        require_supported(problem.replace_options(task=tasks[-1]))
    return tasks


def require_supported(problem: Problem, device: str | None = None) -> None:
    """Raise InputError for the first row of `REFUSALS` that applies. Factorises only to export."""
    for refusal in REFUSALS:
        if refusal.applies(problem, device):
            raise InputError(refusal.message.format(problem=problem))


def require_supported_call(call: SolveCall) -> None:
    """Raise InputError for the first row of `CALL_REFUSALS` that applies."""
    for applies, message in CALL_REFUSALS:
        if applies(call):
            raise InputError(message.format(call=call))


def should_densify(sensing: Array | LinearOperator) -> bool:
    """Return whether `sensing` is an operator that is small enough for the matrix algorithms."""
    return isinstance(sensing, LinearOperator) and math.prod(sensing.shape) <= MAX_DENSIFIED_ENTRIES


def revise_plan(
    problem: Problem, recovery_rate: float, measure_recovery_rate: Callable[[str], float]
) -> str | None:
    """Return the name of a better algorithm if the planned one failed on simulated signals.

    `measure_recovery_rate` runs the named algorithm on such signals.
    """
    is_affordable = math.prod(problem.sensing.shape) <= MAX_REVISION_ENTRIES
    if recovery_rate >= MIN_RECOVERY_RATE or problem.algorithm == PURSUIT.name or not is_affordable:
        return None
    is_better = measure_recovery_rate(PURSUIT.name) > recovery_rate + MIN_RATE_GAIN
    return PURSUIT.name if is_better else None


class SignedRetry(PlanExecutor):
    """The plan without an inferred x ≥ 0, under which negative entries are treated as noise."""

    def __init__(self, problem: Problem, algorithm: str | None) -> None:
        prior = replace(problem.prior, penalty=Penalty(), sign_guessed=False)
        signed = replace(problem, prior=prior, algorithm=algorithm)
        super().__init__(plan_solver(signed), signed)


def _select_fit_tasks(problem: Problem) -> tuple[Task, ...]:
    is_unrolled = problem.method != DEFAULT_METHOD or problem.layers or problem.lam is not None
    sparse_task, examples = Task.NETWORK if is_unrolled else Task.RECOVER, problem.examples
    has_decoder = problem.method in (DEFAULT_METHOD, "lesita") and problem.lam is None
    if not has_decoder or not examples or examples.signal_count < MIN_DECODER_EXAMPLES:
        return (sparse_task,)
    may_be_sparse = problem.has_basis or examples.is_compressible
    is_too_large = math.prod(problem.sensing.shape) > MAX_DECODER_ENTRIES
    trains_on_codes = is_unrolled and examples.is_sparse and examples.is_side_aligned
    if trains_on_codes or (may_be_sparse and is_too_large):
        return (sparse_task,)
    if problem.method == "lesita":
        return (Task.AUTOENCODE,)
    return (Task.RECOVER, Task.LEARN) if may_be_sparse and not is_unrolled else (Task.LEARN,)


def _select_rule(problem: Problem) -> Rule:
    rules, requested = RULES[problem.task], problem.algorithm
    for rule in rules:
        is_candidate = requested in (None, rule.algorithm.name) and rule.supports(problem)
        if is_candidate and (requested or rule.is_preferred(problem)):
            return rule
    names = " or ".join(rule.algorithm.name for rule in rules if rule.supports(problem))
    raise InputError(f"algorithm {requested!r} cannot solve this problem; use {names}")


def _is_sparse_vamp_stable(problem: Problem) -> bool:
    is_small = problem.sensing.shape[1] <= MAX_GRAM_COLUMNS
    return problem.prior.is_plain and is_small and problem.properties.is_well_conditioned


def _is_vamp_preferred(problem: Problem) -> bool:
    properties = problem.properties
    if properties.rank < min(MIN_VAMP_RANK, problem.sensing.shape[1]):
        return False
    is_sketch = _is_sparse_vamp_stable(problem) and properties.is_sparse_sketch
    return not properties.is_coherent(
        MAX_TYPICAL_COSINE_SKETCH if is_sketch else MAX_TYPICAL_COSINE
    )


def _is_sparse_vamp_preferred(problem: Problem) -> bool:
    return _is_sparse_vamp_stable(problem) and _is_vamp_preferred(problem)


def _get_pursuit_retry_error(problem: Problem) -> float:
    """VAMP's averages are unreliable on a small or sparse matrix; elsewhere pursuit never runs."""
    if problem.sensing.shape[1] <= SMALL_PROBLEM_COLUMNS:
        return RETRY_ERROR_SMALL_PROBLEM
    return RETRY_ERROR_SKETCH if problem.properties.is_sparse_sketch else math.inf


def _get_network_retry_error(problem: Problem) -> float:
    """The network cannot use a known noise level or merged columns, so then all are retried."""
    collinear = problem.collinear_columns
    assert collinear
    if len(collinear.columns) or not collinear.factors.all() or problem.prior.noise is not None:
        return -math.inf
    if problem.prior.sign_guessed:
        return RETRY_ERROR_SIGN
    return min(_get_pursuit_retry_error(problem), MAX_OK_ERROR)


def _build_vamp_stage(problem: Problem) -> Stage:
    retry_error = _get_pursuit_retry_error(problem)
    is_retried = retry_error < math.inf and not problem.prior.has_side
    return Stage(VAMP, retry_error, options=(LAYERS_BEFORE_PURSUIT if is_retried else MAX_LAYERS,))


def _build_matrix_plan(problem: Problem, primary: Stage) -> Plan:
    """sparse-vamp → vamp → pursuit, starting at `primary`, and then the post-processing."""
    if problem.is_grouped:
        return _build_group_plan(problem, primary)
    prior, stages, precompiled = problem.prior, [primary], []
    if primary.algorithm is not PURSUIT:
        vamp = _build_vamp_stage(problem)
        stages = [vamp] if primary.algorithm is VAMP else [primary, vamp]
        pursuit = Stage(PURSUIT, vamp.retry_error, PURSUIT_GAIN if prior.has_side else 0.0)
        if problem.sensing.shape[1] <= SMALL_PROBLEM_COLUMNS:
            precompiled = [pursuit, *stages]
        stages.append(Stage(DIVERGENCE_REPAIR, MAX_OK_ERROR, is_in_place=True))
        if pursuit.retry_error < math.inf:
            stages.append(pursuit)
    if prior.noise == 0:
        stages.append(Stage(LEAST_SQUARES, is_in_place=True))
    stages.append(Stage(ERROR_NORMALIZATION, is_in_place=True))
    if prior.sign_guessed:
        algorithm = PURSUIT.name if primary.algorithm is PURSUIT else None
        stages.append(Stage(SIGNED_RETRY, RETRY_ERROR_SIGN, SIGNED_GAIN, (algorithm,)))
    return Plan(tuple(stages), tuple(precompiled))


def _build_group_plan(problem: Problem, primary: Stage) -> Plan:
    """vamp → group-pursuit, starting at `primary`, if the problem is small enough for both."""
    (m, n), groups, stages = problem.sensing.shape, problem.prior.penalty.groups, [primary]
    if primary.algorithm is VAMP:
        max_support = MAX_SUPPORT_RATIO * m if m < min(MIN_GROUP_VAMP_ROWS, n) else None
        stages = [
            Stage(VAMP, options=(MAX_LAYERS, max_support)),
            Stage(DIVERGENCE_REPAIR, MAX_OK_ERROR, is_in_place=True),
        ]
        if m < MIN_GROUP_VAMP_ROWS:
            stages.append(Stage(GROUP_PURSUIT, RETRY_ERROR_SMALL_PROBLEM, PURSUIT_GAIN))
        elif (len(groups.sizes) if groups else n) <= SMALL_PROBLEM_COLUMNS:
            stages.append(Stage(GROUP_PURSUIT, MAX_OK_ERROR, PURSUIT_GAIN))
    return Plan((*stages, Stage(ERROR_NORMALIZATION, is_in_place=True)))


def _add_fallback(fallback: AlgorithmSpec) -> Callable[[Problem, Stage], Plan]:
    return lambda problem, primary: Plan((primary, Stage(fallback)))


def _needs_default_network(problem: Problem, device: str | None) -> bool:
    return problem.task is Task.EXPORT or (problem.task is Task.RECOVER and device is not None)


def _needs_pursuit(problem: Problem) -> bool:
    """Return whether pursuit is planned and VAMP alone fails even on easy simulated signals."""
    if _select_rule(problem.replace_options(task=Task.RECOVER)).algorithm is not PURSUIT:
        return False
    rng, operator = np.random.default_rng(0), problem.dense
    shape, active_count = (32, operator.shape[1]), max(min(operator.shape) // 10, 1)
    x = rng.random(shape) * (rng.random(shape).argsort(1) < active_count)
    y = operator.forward(x.astype(operator.dtype))
    y += 0.01 * y.std() * rng.standard_normal(y.shape)
    truth, estimates = x * operator.factors, Estimates.allocate_for(np.zeros(shape, y.dtype))
    vamp = _build_vamp_stage(problem).create(problem)
    vamp.solve(y, truth if problem.prior.has_side else None, estimates)
    return compute_recovery_rate(estimates.x, truth) <= MIN_EXPORT_RECOVERY_RATE


# For each task, the first rule whose algorithm supports the problem and is preferred applies.
RULES: dict[Task, tuple[Rule, ...]] = {
    Task.RECOVER: (
        Rule(SPARSE_VAMP, _is_sparse_vamp_preferred, _build_matrix_plan),
        Rule(VAMP, _is_vamp_preferred, _build_matrix_plan),
        Rule(PURSUIT, build_plan=_build_matrix_plan),
        Rule(GROUP_PURSUIT, build_plan=_build_group_plan),
        Rule(DECONVOLUTION),
        Rule(SHRINKAGE),
    ),
    Task.LASSO: (
        Rule(
            COORDINATE_DESCENT,
            lambda problem: problem.dense.coherence < MAX_DESCENT_COHERENCE,
            _add_fallback(ADMM),
        ),
        Rule(ACTIVE_SET, build_plan=_add_fallback(ADMM)),
        Rule(ADMM),
        Rule(BLOCK_DESCENT, build_plan=_add_fallback(FISTA)),
        Rule(FISTA),
    ),
    Task.OMP: (Rule(OMP),),
}

REFUSALS = (
    Refusal(
        "complex-nonnegative",
        lambda problem, device: problem.prior.is_complex and problem.prior.penalty.nonnegative,
        "x cannot be both complex and non-negative; drop nonnegative=True, or drop complex=True"
        " and pass real codes, side and basis",
    ),
    Refusal(
        "lasso-side-structure",
        lambda problem, device: (
            problem.task is Task.LASSO
            and problem.prior.has_side
            and (problem.prior.penalty.nonnegative or problem.is_grouped)
        ),
        "side was passed with nonnegative=True or groups, but lasso takes side only without"
        " nonnegative or groups; drop side or those options",
    ),
    Refusal(
        "method-lam",
        lambda problem, device: problem.lam is not None and problem.method not in CLASSICAL_METHODS,
        "lam is {problem.lam} and method is {problem.method!r}, but only ista, fista and sita take"
        " lam; drop lam, or pass one of those methods",
    ),
    Refusal(
        "method-side",
        lambda problem, device: (
            problem.method not in (DEFAULT_METHOD, *SIDE_METHODS) and problem.prior.has_side
        ),
        "method {problem.method!r} takes no side information;"
        f" drop side, drop method, or use one of {', '.join(SIDE_METHODS)}",
    ),
    Refusal(
        "examples-without-side",
        lambda problem, device: (
            problem.examples and problem.method in SIDE_METHODS and not problem.prior.has_side
        ),
        "method {problem.method!r} reads side information, but side is None;"
        " pass side with one row for each row of codes",
    ),
    Refusal(
        "decoder-size",
        lambda problem, device: (
            problem.task in (Task.LEARN, Task.AUTOENCODE)
            and math.prod(problem.sensing.shape) > MAX_DECODER_ENTRIES
        ),
        "A has shape {problem.sensing.shape}, but learning a decoder allows"
        f" {MAX_DECODER_ENTRIES:,} entries; split the signals into shorter windows, or pass basis",
    ),
    Refusal(
        "network-noise",
        lambda problem, device: problem.task is Task.NETWORK and problem.prior.noise is not None,
        "noise is {problem.prior.noise}, but a network of fixed depth takes snr_db;"
        " replace noise by snr_db, or drop method and layers",
    ),
    Refusal(
        "network-joint",
        lambda problem, device: (
            problem.snapshot_count and (problem.task is Task.NETWORK or device is not None)
        ),
        "joint=True is for the default solver on the CPU; drop method, layers and device",
    ),
    Refusal(
        "network-structure",
        lambda problem, device: (
            problem.task is Task.NETWORK
            and (problem.has_basis or problem.is_grouped or problem.sum_to_one)
        ),
        "basis, groups and sum_to_one are for the default solver; drop method and layers",
    ),
    Refusal(
        "network-real-form",
        lambda problem, device: problem.task is Task.NETWORK and problem.is_real_form,
        "A is complex and nonnegative=True, but a network of fixed depth needs a real A for real x;"
        " drop nonnegative=True, or drop method and layers",
    ),
    Refusal(
        "operator-sum",
        lambda problem, device: (
            problem.task is Task.RECOVER and problem.sum_to_one and not problem.is_matrix
        ),
        "sum_to_one needs A as a matrix, but A is {problem.sensing}; pass A.toarray()",
    ),
    Refusal(
        "joint-side",
        lambda problem, device: (
            problem.task is Task.RECOVER and problem.snapshot_count and problem.prior.has_side
        ),
        "joint=True takes no side information; fit without side",
    ),
    Refusal(
        "default-network-structure",
        lambda problem, device: (
            _needs_default_network(problem, device)
            and (
                not problem.is_matrix
                or problem.is_grouped
                or problem.has_basis
                or problem.sum_to_one
                or problem.is_real_form
            )
        ),
        "export, network() and device= need a matrix A, without basis, groups, sum_to_one or"
        " nonnegative under a complex A; solve on the CPU, or fit without these",
    ),
    Refusal(
        "export-pursuit",
        lambda problem, device: problem.task is Task.EXPORT and _needs_pursuit(problem),
        "A of shape {problem.sensing.shape} is solved by Bayesian pursuit, which ONNX cannot"
        " express; fit with layers or a named method to export",
    ),
)

# Unsupported calls of a fitted solver. A message may use the field {call}.
CALL_REFUSALS: tuple[tuple[Callable[[SolveCall], object], str], ...] = (
    (
        lambda call: call.is_lazy and call.has_out,
        "out was passed, but Y is a Dask array, whose result is lazy;"
        " omit out, and call result.x.store(out)",
    ),
    (
        lambda call: call.is_lazy and call.is_joint,
        "Y is a Dask array, which joint=True does not support;"
        " pass Y.compute(), or call solve on each block",
    ),
    (
        lambda call: call.is_joint and call.is_learned,
        "joint=True needs a sparse solver, not a learned decoder; omit joint",
    ),
    (
        lambda call: call.splits_y and (call.is_constrained or call.is_learned),
        "Y is complex, but this solver is learned or constrained for real x;"
        " pass real Y, or fit with complex=True",
    ),
    (
        lambda call: call.has_unexpected_complex_side and call.is_trained,
        "side is complex but this solver was trained on real side information;"
        " pass real side, or fit with complex side",
    ),
    (
        lambda call: len(call.missing_bands) and call.is_trained,
        "column {call.missing_bands[0]} of Y (counting from 0) is missing in every row, but this"
        " solver was trained on all bands; fit it without the {call.missing_bands.size} missing"
        " rows of A",
    ),
)
