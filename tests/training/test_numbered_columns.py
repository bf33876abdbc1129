import numpy as np

from node_cli.training.quantities import unlike_columns
from tests.problems import dataset, trajectory


def test_numbered_species_keep_their_own_scales_beside_a_field():
    t, random = np.linspace(0, 1, 9), np.random.default_rng(0)
    field = {f"u{i}": np.exp(-((i - 30) ** 2) / 40 - t) + random.normal(0, 0.01, 9) for i in range(60)}
    species = {f"x{i}": 10 ** random.uniform(-3, 0) * np.exp(-t) for i in range(60)}
    assert unlike_columns(dataset(trajectory(t, **field, **species))) == {"x"}
