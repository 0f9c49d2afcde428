"""Every algorithm on every type of problem, the plans, and the refusals."""

from dataclasses import replace

import numpy as np
import pytest
from problems import build_ricker_matrix, compute_nmse_db, draw_gaussian_matrix

import sparsefold as sf
from sparsefold.operators import Convolution, Hadamard
from sparsefold.priors.groups import Groups
from sparsefold.priors.penalty import SidePenalty, create_penalty
from sparsefold.priors.prior import Prior
from sparsefold.solvers.estimates import Estimates
from sparsefold.solvers.plan import Plan, PlanExecutor
from sparsefold.solvers.planner import REFUSALS, RULES, plan_fit, plan_solver
from sparsefold.solvers.portable.lasso import LassoBatch, LassoIterate, StoppingRule
from sparsefold.solvers.problem import ExampleProperties, Problem, Task

WIDE = draw_gaussian_matrix(80, 150)
SMALL = draw_gaussian_matrix(40, 80)
COMPLEX = WIDE + 1j * draw_gaussian_matrix(80, 150, 2)
LONG_CONVOLUTION = Convolution(build_ricker_matrix(61)[30], 1100)
HADAMARD = Hadamard(np.random.default_rng(0).permutation(1024)[:400], 1024)
NONNEGATIVE = Prior(create_penalty(True))
ANY_MATRIX = {"admm", "fista", "vamp"}  # algorithms for any penalty on a matrix
# The operator, the prior, and the algorithms that must solve the problem. The others must refuse.
PROBLEM_TYPES = {
    "real": (
        WIDE,
        Prior(),
        {*ANY_MATRIX, "omp", "sparse-vamp", "pursuit", "coordinate-descent", "active-set"},
    ),
    "nonnegative": (WIDE, NONNEGATIVE, {*ANY_MATRIX, "pursuit", "active-set"}),
    "complex": (COMPLEX, Prior(is_complex=True), {*ANY_MATRIX, "omp", "pursuit"}),
    "side": (WIDE, Prior(has_side=True), {*ANY_MATRIX, "pursuit"}),
    "groups": (
        WIDE,
        Prior(create_penalty(False, Groups(np.arange(150) // 2))),
        {*ANY_MATRIX, "group-pursuit"},
    ),
    "joint": (WIDE, Prior(), {"vamp", "group-pursuit"}),
    "operator": (HADAMARD, Prior(), {"shrinkage", "fista"}),
    "operator-nonnegative": (HADAMARD, NONNEGATIVE, {"shrinkage", "fista"}),
    "operator-side": (HADAMARD, Prior(has_side=True), {"shrinkage", "fista"}),
    "convolution-side": (
        LONG_CONVOLUTION,
        Prior(has_side=True),
        {"deconvolution", "shrinkage", "fista"},
    ),
    "operator-joint": (HADAMARD, Prior(), {"shrinkage"}),
    "convolution": (
        LONG_CONVOLUTION,
        Prior(),
        {"deconvolution", "shrinkage", "block-descent", "fista"},
    ),
}
ALGORITHMS = [(task, rule.algorithm.name) for task, rules in RULES.items() for rule in rules]


def run_plan(problem, y, side):
    """Return the x of the planned algorithms, with a small penalty for the Lasso."""
    plan, n = plan_solver(problem), problem.sensing.shape[1]
    x = np.zeros((len(y), n * (problem.snapshot_count or 1)), y.dtype)
    if problem.task is Task.RECOVER:
        PlanExecutor(plan, problem).solve(y, side, Estimates.allocate_for(x))
    elif problem.task is Task.OMP:
        options = {"max_nonzeros": 6, "order_recursive": True, "allow_float32": False}
        plan.stages[0].create(problem, **options).solve(y, np.ones(len(y)), np.zeros(len(y)), x)
    else:
        factors, weights = problem.scaled.factors, np.full(x.shape, 1e-3)
        penalty = problem.prior.penalty.replace_weights(weights)
        penalty = penalty if side is None else SidePenalty(weights, side=side / factors)
        iterate = LassoIterate(x)
        for stage in plan.stages:
            algorithm = stage.create(problem)
            iterate = algorithm.solve(LassoBatch(y, penalty), iterate, StoppingRule(1e-3, 20_000))
        assert iterate.gap.max() <= 1e-3
        x = iterate.x * factors
    return x


@pytest.mark.parametrize(("task", "algorithm"), ALGORITHMS)
@pytest.mark.parametrize("problem_type", PROBLEM_TYPES)
def test_algorithm_solves_problem_or_is_refused(rng, problem_type, task, algorithm):
    sensing, prior, supported = PROBLEM_TYPES[problem_type]
    n, snapshot_count = sensing.shape[1], 2 if problem_type.endswith("joint") else None
    problem = Problem(task, sensing, prior, algorithm, snapshot_count)
    if algorithm not in supported:
        with pytest.raises(sf.InputError, match=rf"{algorithm}|side|joint"):
            plan_solver(problem)
        return
    assert plan_solver(problem).name == algorithm
    support = np.zeros(n)
    support[[10, 11, 70, 71, 130, 131] if prior.penalty.groups else [10, 70, 130]] = 1
    x = support * rng.uniform(1, 2, (2, snapshot_count or 1, n))
    y = (x.reshape(-1, n) @ sensing.T).reshape(2, -1)
    norms = np.linalg.norm(y, axis=1, keepdims=True)
    x, y = x.reshape(2, -1) / norms, np.ascontiguousarray(y / norms)
    estimate = run_plan(problem, y, 1.1 * x if prior.has_side else None)
    assert compute_nmse_db(estimate, x) < (-30 if task is Task.LASSO else -60)


def list_stage_names(plan):
    return [
        list_stage_names(stage.algorithm)
        if isinstance(stage.algorithm, Plan)
        else stage.algorithm.name
        for stage in plan.stages
    ]


VAMP_STAGES = ["vamp", "divergence-repair"]
FINAL = "error-normalization"


@pytest.mark.parametrize(
    ("problem", "device", "expected"),
    [
        (Problem(Task.RECOVER, WIDE, Prior()), None, ["sparse-vamp", *VAMP_STAGES, FINAL]),
        (
            Problem(Task.RECOVER, SMALL, Prior(noise=0.0)),
            None,
            ["sparse-vamp", *VAMP_STAGES, "pursuit", "least-squares", FINAL],
        ),
        (
            Problem(Task.RECOVER, WIDE, replace(NONNEGATIVE, sign_guessed=True)),
            None,
            [*VAMP_STAGES, FINAL, "signed-retry"],
        ),
        (
            Problem(Task.RECOVER, SMALL, Prior(), snapshot_count=3),
            None,
            [*VAMP_STAGES, "group-pursuit", FINAL],
        ),
        (Problem(Task.RECOVER, WIDE, NONNEGATIVE), "cuda", ["network", [*VAMP_STAGES, FINAL]]),
        (Problem(Task.RECOVER, build_ricker_matrix(150), Prior()), "cuda", ["pursuit", FINAL]),
        (Problem(Task.RECOVER, LONG_CONVOLUTION, Prior()), None, ["deconvolution"]),
        (Problem(Task.RECOVER, HADAMARD, Prior()), None, ["shrinkage"]),
        (Problem(Task.EXPORT, WIDE, Prior()), None, ["network"]),
        (Problem(Task.NETWORK, build_ricker_matrix(150), Prior()), "cuda", ["network"]),
        (
            Problem(Task.LASSO, draw_gaussian_matrix(120, 200), Prior()),
            None,
            ["coordinate-descent", "admm"],
        ),
        (Problem(Task.LASSO, build_ricker_matrix(80), Prior()), None, ["active-set", "admm"]),
        (Problem(Task.LASSO, COMPLEX, Prior(is_complex=True)), None, ["admm"]),
        (Problem(Task.LASSO, LONG_CONVOLUTION, Prior()), None, ["block-descent", "fista"]),
        (Problem(Task.LASSO, HADAMARD, Prior()), None, ["fista"]),
    ],
)
def test_plan_lists_algorithm_and_fallbacks(problem, device, expected):
    assert list_stage_names(plan_solver(problem, device)) == expected


LARGE_OPERATOR = Convolution(build_ricker_matrix(61)[30], 5000)
SPARSE_CODES = ExampleProperties(100, is_sparse=True, is_compressible=True, is_side_aligned=True)
DENSE_CODES = SPARSE_CODES._replace(is_sparse=False, is_compressible=False)
LESITA = {"method": "lesita", "prior": Prior(has_side=True)}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [Task.RECOVER]),
        ({"layers": 3}, [Task.NETWORK]),
        ({"method": "fista", "lam": 0.1, "examples": DENSE_CODES}, [Task.NETWORK]),
        ({"examples": DENSE_CODES}, [Task.LEARN]),
        ({"examples": DENSE_CODES, "layers": 3}, [Task.LEARN]),
        ({"examples": DENSE_CODES, "has_basis": True}, [Task.RECOVER, Task.LEARN]),
        ({"examples": DENSE_CODES._replace(signal_count=9)}, [Task.RECOVER]),
        ({"examples": SPARSE_CODES}, [Task.RECOVER, Task.LEARN]),
        ({"examples": SPARSE_CODES, "layers": 3}, [Task.NETWORK]),
        ({"examples": SPARSE_CODES, "sensing": LARGE_OPERATOR}, [Task.RECOVER]),
        ({"examples": SPARSE_CODES} | LESITA, [Task.NETWORK]),
        ({"examples": SPARSE_CODES._replace(is_side_aligned=False)} | LESITA, [Task.AUTOENCODE]),
        ({"examples": DENSE_CODES} | LESITA, [Task.AUTOENCODE]),
    ],
)
def test_plan_fit_lists_solver_types(options, expected):
    assert list(plan_fit(replace(Problem(Task.FIT, SMALL, Prior()), **options))) == expected


REFUSED_CALLS = {
    "complex-nonnegative": lambda: sf.fit(SMALL, complex=True, nonnegative=True, basis="dct"),
    "lasso-side-structure": lambda: sf.lasso(SMALL, np.ones(40), 1, np.ones(80), nonnegative=True),
    "method-lam": lambda: sf.fit(SMALL, method="lista", lam=0.1),
    "method-side": lambda: sf.fit(SMALL, method="lista", side=True),
    "examples-without-side": lambda: sf.fit(SMALL, method="sita", codes=np.eye(80)),
    "decoder-size": lambda: sf.fit(LARGE_OPERATOR, codes=np.ones((10, 5000))),
    "network-noise": lambda: sf.fit(SMALL, layers=3, noise=0.1),
    "network-joint": lambda: sf.fit(SMALL).solve(np.ones((2, 40)), joint=True, device="cpu"),
    "network-structure": lambda: sf.fit(SMALL, method="lista", sum_to_one=True),
    "network-real-form": lambda: sf.fit(COMPLEX, layers=3, nonnegative=True),
    "operator-sum": lambda: sf.fit(LARGE_OPERATOR, sum_to_one=True),
    "joint-side": lambda: sf.solve(SMALL, np.ones((1, 2, 40)), side=np.ones((1, 80)), joint=True),
    "default-network-structure": lambda: sf.fit(LARGE_OPERATOR).export("unused.onnx"),
    "export-pursuit": lambda: sf.fit(build_ricker_matrix(100, 0.05)).export("unused.onnx"),
}


@pytest.mark.filterwarnings("ignore::sparsefold.IdentifiabilityWarning")
@pytest.mark.parametrize("refusal", REFUSALS, ids=lambda refusal: refusal.name)
def test_public_call_reaches_each_refusal(refusal, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(sf.InputError) as error:
        REFUSED_CALLS[refusal.name]()
    assert str(error.value).endswith(refusal.message.rpartition("}")[2])
