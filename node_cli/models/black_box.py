"""`model=mlp` and `model=hamiltonian`: a state for each measured column, started from the data."""

import torch
from torch import Tensor, nn

from node_cli.data.dataset import Dataset
from node_cli.diagnostic import bad_config
from node_cli.models.config import HamiltonianConfig, MlpConfig
from node_cli.models.layout import Layout
from node_cli.models.model import Dynamics, Model
from node_cli.models.network import Network
from node_cli.models.observation import Observation
from node_cli.ode.system import Point


class LeadingStates(nn.Module):
    def __init__(self, count: int) -> None:
        super().__init__()
        self.count = count

    def forward(self, point: Point) -> Tensor:
        return point.y[:, : self.count]


class InitialFromData(nn.Module):
    """The first observations, then a trained start for any hidden states."""

    def __init__(self, layout: Layout, hidden: int = 0) -> None:
        super().__init__()
        self.columns = slice(layout.first_initial, layout.first_initial + len(layout.initial))
        self.hidden = nn.Parameter(torch.zeros(hidden)) if hidden else None

    def forward(self, point: Point) -> Tensor:
        observed = point.args[:, self.columns]
        return (
            observed
            if self.hidden is None
            else torch.cat([observed, self.hidden.expand(len(observed), -1)], 1)
        )


class NetworkField(nn.Module):
    def __init__(self, network: Network, layout: Layout) -> None:
        super().__init__()
        self.network, self.layout = network, layout

    def features(self, point: Point) -> Tensor:
        drivers = self.layout.drivers(point)
        return torch.cat([point.y, torch.stack(drivers, 1)], 1) if drivers else point.y

    def forward(self, point: Point) -> Tensor:
        return self.network(self.features(point))  # type: ignore[no-any-return]

    def calibrate(self, points: Point, rates: Tensor | None) -> None:
        assert rates is not None
        self.network.fit_inputs(self.features(points))
        self.network.scale.copy_(self.output_scale(rates))

    def output_scale(self, rates: Tensor) -> Tensor:
        return rates


class HamiltonianField(NetworkField):
    """The network is H(q, p), with q' = dH/dp and p' = -dH/dq. q is the first half of the states."""

    def forward(self, point: Point) -> Tensor:
        gradient = torch.func.grad(lambda y: self.network(self.features(point._replace(y=y))).sum())(point.y)
        grad_q, grad_p = gradient.chunk(2, 1)
        return torch.cat([grad_p, -grad_q], 1)

    def output_scale(self, rates: Tensor) -> Tensor:
        partners = self.network.gain[: len(rates)].roll(len(rates) // 2)
        return (rates / partners).mean()


def data_layout(dataset: Dataset, columns: list[str], cells: tuple[str, ...] = ()) -> Layout:
    if not columns:
        message = "This model learns the dynamics of measured columns, and the dataset has none."
        raise bad_config("dataset", message, "Use model=equations, or a dataset with observations.")
    return Layout((), dataset.covariates, tuple(columns), (), dataset.inputs, dataset.hold, cells)


def direct_observation(columns: list[str]) -> Observation:
    return Observation(columns, LeadingStates(len(columns)), dict(enumerate(columns)))


def build_black_box(config: MlpConfig | HamiltonianConfig, dataset: Dataset, columns: list[str]) -> Model:
    layout, latent = data_layout(dataset, columns), config.latent if isinstance(config, MlpConfig) else 0
    if latent < 0:
        raise bad_config("model.latent", f"model.latent is {latent}.", "Give 0 or more.")
    states = [*columns, *(f"latent_{i}" for i in range(latent))]
    energy = isinstance(config, HamiltonianConfig)
    if energy and len(states) % 2:
        message = f"A Hamiltonian has as many momenta as positions, and the columns are: {', '.join(states)}."
        raise bad_config("model", message, "Give the positions, then their momenta.")
    sizes = [
        len(states) + len(layout.inputs) + len(layout.covariates),
        *config.hidden,
        1 if energy else len(states),
    ]
    network = Network(sizes, config.activation, config.penalty, "model")
    field, start = (
        (HamiltonianField if energy else NetworkField)(network, layout),
        InitialFromData(layout, latent),
    )
    module = nn.ModuleDict({"field": field, "start": start})
    model = Model(module, states, layout, direct_observation(columns), Dynamics(field, start))
    model.networks, model.calibrate = {"energy" if energy else "field": network}, field.calibrate
    return model
