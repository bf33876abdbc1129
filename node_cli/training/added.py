"""`loss.add`: further terms of the loss, which are expressions of the shared parameters."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from node_cli.diagnostic import bad_config
from node_cli.engines.jacobians import gradients
from node_cli.models.formulas import Formulas
from node_cli.models.model import Model
from node_cli.ode.system import Point
from node_cli.training.least_squares import Jacobian


class AddedTerms:
    def __init__(self, model: Model, terms: list[Any]) -> None:
        if model.function_of is None:
            fix = "Use model=equations, or a network's `penalty`."
            raise bad_config("loss.add", "loss.add needs named parameters.", fix)
        self.weights, self.functions = model.weights, []
        for index, term in enumerate(terms):
            function = model.function_of([(term, key := f"loss.add.{index}")])
            assert isinstance(function, Formulas)
            if others := [name for name, kind, _ in function.leaves if kind != "scalar"]:
                message = f"'{others[0]}' is not a parameter that all trajectories share."
                raise bad_config(key, message, "Write the term with those parameters and constants alone.")
            if not function.leaves or function.program.uses("network"):
                raise bad_config(
                    key, "This term is not an expression of trained parameters alone.", "Remove it."
                )
            self.functions.append(function)
        self.scalars, self.span = self.weights.named["scalars"], dict(self.weights.spans())["scalars"]

    def at(self, x: Tensor) -> Tensor:
        """Their sum, with its graph."""
        self.weights.load(x)
        zero, nothing = x.new_zeros(()), x.new_zeros((1, 0))
        point = Point(zero, zero, zero, nothing, nothing, nothing)
        return torch.stack([function(point).sum() for function in self.functions]).sum()

    def value(self, x: Tensor) -> float:
        with self.weights.lock, torch.no_grad():
            return float(self.at(x))

    def gradient(self, x: Tensor) -> Tensor:
        with self.weights.lock, torch.enable_grad():
            return self.flat(gradients(self.at(x), [self.scalars])[0], x)

    def linearised(self, jacobian: Jacobian, x: Tensor) -> Jacobian:
        with self.weights.lock, torch.enable_grad():
            (slope,) = torch.autograd.grad(self.at(x), self.scalars, create_graph=True)
            hessian = torch.stack([gradients(each, [self.scalars], retain=True)[0] for each in slope])
        return jacobian.with_term(self.flat(slope, x), np.arange(len(x))[self.span], hessian)

    def flat(self, slope: Tensor, x: Tensor) -> Tensor:
        return torch.nn.functional.pad(slope.detach(), (self.span.start, len(x) - self.span.stop))
