"""Each penalty against CVXPY and against the definition of the dual norm."""

import cvxpy
import numpy as np
import pytest

from sparsefold.priors.groups import Groups
from sparsefold.priors.penalty import SidePenalty, create_penalty

LABELS = np.array([0, 1, 1, 2, 2, 2, 0, 3])
GROUP_WEIGHTS = np.array([0.3, 1.2, 0.7, 0.5])
WEIGHTS = GROUP_WEIGHTS[LABELS]
SIDE = np.linspace(-2, 2, 8)


def sum_entries(x):
    return WEIGHTS @ cvxpy.abs(x)


def sum_groups(x):
    return sum(
        weight * cvxpy.norm2(x[group == LABELS]) for group, weight in enumerate(GROUP_WEIGHTS)
    )


PENALTIES = {
    "l1": (create_penalty(False), sum_entries),
    "nonnegative": (create_penalty(True), sum_entries),
    "groups": (create_penalty(False, Groups(LABELS)), sum_groups),
    "nonnegative-groups": (create_penalty(True, Groups(LABELS)), sum_groups),
    "side": (SidePenalty(side=SIDE[None]), lambda x: sum_entries(x) + sum_entries(x - SIDE)),
}


@pytest.mark.parametrize("name", PENALTIES)
def test_proximal_operator_and_value_match_cvxpy(rng, name):
    penalty, build_cost = PENALTIES[name]
    penalty, v = penalty.replace_weights(WEIGHTS[None]), 2 * rng.standard_normal(8)
    x = cvxpy.Variable(8, nonneg=penalty.nonnegative)
    cvxpy.Problem(cvxpy.Minimize(cvxpy.sum_squares(x - v) / 2 + build_cost(x))).solve("CLARABEL")
    np.testing.assert_allclose(penalty.apply_prox(v[None])[0], x.value, atol=1e-3)
    assert penalty.evaluate(x.value[None])[0] == pytest.approx(build_cost(x).value)


@pytest.mark.parametrize("name", [name for name in PENALTIES if name != "side"])
def test_dual_norm_is_maximum_over_unit_ball(rng, name):
    penalty, build_cost = PENALTIES[name]
    gradient, x = rng.standard_normal(8), cvxpy.Variable(8, nonneg=penalty.nonnegative)
    expected = cvxpy.Problem(cvxpy.Maximize(gradient @ x), [build_cost(x) <= 1]).solve("CLARABEL")
    dual_norm = penalty.replace_weights(WEIGHTS[None]).compute_dual_norm(gradient[None])
    assert dual_norm[0] == pytest.approx(expected, rel=1e-6)
