import numpy as np
import pytest
import torch

from node_cli.checks.rules.non_finite import NonFiniteWatch
from node_cli.ode.site import at_key, calling
from tests.checks.planted import OUR_FILE, load, step

STATES = [[1.0, 2.0], [3.0, 0.0], [5.0, 6.0]]


def evaluate(field, y=None):
    with calling("field", np.array([0.1, 0.2, 0.3]), ["a", "b", "c"]) as call:
        call.result = field(torch.tensor(STATES) if y is None else y)
    return call.result


def watched(*fields):
    with NonFiniteWatch() as watch:
        for field in fields:
            evaluate(field)
    return watch.findings


@pytest.mark.parametrize(
    "field",
    [
        lambda y: y[:, :1] / y,
        lambda y: (y.T[:1] / y.T).T,
        lambda y: y[:, :1].repeat(1, 2).div_(y),
        torch.func.vmap(lambda row: row[0] / row),
    ],
    ids=["plain", "transposed", "in place", "vmap"],
)
def test_a_finding_has_the_trajectory_its_time_and_the_operands(field):
    (found,) = watched(field)
    assert (found.message, found.phase) == ("div(3, 0) makes an infinity", "forward")
    assert (found.trajectory, found.t) == ("b", 0.2)


def test_a_nan_is_traced_through_a_tensor_that_is_filled_in():
    def field(y):
        rates = torch.empty_like(y).fill_(float("nan"))
        rates[:, 0] = torch.log(y[:, 1] - 1)
        rates[:, 1] = y[:, 0]
        return rates

    assert [found.message for found in watched(field)] == ["log(-1) makes NaN"]


def test_the_branch_that_where_takes_is_the_one_blamed():
    (found,) = watched(lambda y: torch.where(y < 0, torch.sqrt(-y), torch.log(y)))
    assert found.operation == "log"


def test_a_state_that_was_already_nan_is_blamed_on_no_operation():
    with NonFiniteWatch() as watch:
        evaluate(torch.sqrt, torch.full((3, 2), float("nan")))
    assert watch.findings == []


def test_the_first_and_the_last_distinct_culprits_are_kept():
    overflow, root, logarithm = (lambda y: (100 * y).exp()), (lambda y: (-y).sqrt()), (lambda y: y.log())
    findings = watched(overflow, root, overflow, logarithm, overflow)
    assert [found.operation for found in findings] == ["exp", "log"]
    assert "overflowed" in findings[0].fix


def test_a_derivative_is_blamed_on_its_forward_line_time_and_trajectory():
    with NonFiniteWatch() as watch:
        rates = evaluate(lambda y: y.sqrt(), torch.tensor(STATES, requires_grad=True))
        assert watch.findings == []
        rates.sum().backward()
    (found,) = watch.findings
    assert found.message == "the derivative of sqrt makes an infinity (result 0)"
    assert (found.phase, found.trajectory, found.t) == ("backward", "b", 0.2)


def test_an_untaken_branch_is_a_backward_fault():
    with NonFiniteWatch() as watch:
        step(load("faulty_fields").UntakenBranch, "cpu")
    (found,) = watch.findings
    assert found.phase == "backward" and "inner where" in found.fix


def test_an_equation_is_named_by_its_key_in_both_passes():
    equation = eval(compile("lambda y: y.sqrt()", OUR_FILE, "eval"))
    for shift, phase in ((-1, "forward"), (0, "backward")):
        y = torch.tensor(STATES, requires_grad=True)
        with NonFiniteWatch() as watch:
            with at_key("model.equations.v"):
                rates = evaluate(equation, y + shift)
            torch.autograd.grad(rates.sum(), y)
        assert [(x.key, x.file, x.phase) for x in watch.findings] == [("model.equations.v", None, phase)]


def test_outside_the_model_only_what_reaches_the_loss_is_reported():
    x = torch.tensor([0.0, 1.0], requires_grad=True)
    with NonFiniteWatch() as watch:
        (x.detach() ** -0.2).clamp(max=10)  # As a step controller does with an error of zero.
        loss = (x - 1).log().sum()
        assert watch.findings == []
        watch.blame(loss)
    assert [(found.operation, found.t) for found in watch.findings] == [("log", None)]
