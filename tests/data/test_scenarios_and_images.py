import math

import numpy as np
import pytest
from PIL import Image

from node_cli.data.config import ImageConfig, ScenariosConfig
from node_cli.data.dataset import VALIDATION
from node_cli.data.image import load_image
from node_cli.data.scenarios import draw_covariates, load_scenarios
from node_cli.diagnostic import DiagnosticError


def test_lists_are_zipped_into_scenarios_that_end_at_until():
    dataset = load_scenarios(ScenariosConfig(until=3, each={"h": [1, 5], "v": [0, 2]}, validation=0.5), 0)
    found = [
        (one.id, one.start, one.t.tolist(), one.covariates, one.split[0]) for one in dataset.trajectories
    ]
    assert found == [("0", 0, [3], {"h": 1, "v": 0}, 0), ("1", 0, [3], {"h": 5, "v": 2}, VALIDATION)]
    assert (dataset.columns, dataset.measured) == (["h", "v"], [])


def test_no_covariates_give_one_scenario():
    assert len(load_scenarios(ScenariosConfig(until=1), 0).trajectories) == 1


def test_draws_fill_their_range_and_depend_only_on_seed_and_name():
    def draws(uniform, seed, name="h"):
        return [values[name] for values in draw_covariates({}, 200, uniform, seed)]

    alone, both = draws({"h": [1, 10]}, 0), {"a": [1, 10], "h": [1, 10]}
    assert 1 <= min(alone) < 2 < 9 < max(alone) <= 10
    assert alone == draws(both, 0)
    assert alone not in (draws(both, 1), draws(both, 0, "a"))


@pytest.mark.parametrize(
    ("keys", "key"),
    [
        ({"until": None}, "until"),
        ({"each": {"a": [1], "b": [1, 2]}}, "each"),
        ({"each": {"a": [1]}, "count": 2}, "count"),
        ({"uniform": {"a": [0, 1]}}, "count"),
        ({"uniform": {"a": [1, 0]}, "count": 2}, "uniform.a"),
        ({"validation": 0.5}, "validation"),
    ],
)
def test_bad_scenarios_are_refused_by_key(keys, key):
    with pytest.raises(DiagnosticError) as raised:
        load_scenarios(ScenariosConfig(**{"until": 1, **keys}), 0)
    assert raised.value.diagnostic.key == f"dataset.{key}"


def test_the_default_picture_follows_its_formula_with_scattered_pixels_held_out():
    dataset = load_image(ImageConfig())
    (pixels,) = dataset.trajectories
    x, y = 50 / 199, 20 / 99
    expected = [x, y, math.cos(2 * x) ** 2, 0, math.cos(x + y) ** 2]
    assert dataset.image_shape == (100, 200)
    assert [values[20 * 200 + 50] for values in pixels.columns.values()] == pytest.approx(expected)
    held = pixels.split.reshape(100, 200) == VALIDATION
    assert held.sum() == 5000
    assert held.any(axis=0).all() and held.any(axis=1).all()
    assert (load_image(ImageConfig()).trajectories[0].split == pixels.split).all()


def colours(image, path, **options):
    image.save(path, **options)
    dataset = load_image(ImageConfig(path=str(path), validation=0))
    channels = np.stack([dataset.stacked(name) for name in ("red", "green", "blue")], axis=-1)
    return channels.reshape(*dataset.image_shape, 3)


@pytest.mark.parametrize(
    ("image", "expected"),
    [
        (Image.new("L", (2, 1), 51), [0.2, 0.2, 0.2]),
        (Image.new("1", (2, 1), 1), [1, 1, 1]),
        (Image.new("RGB", (2, 1), (255, 0, 51)).convert("P"), [1, 0, 0.2]),
        (Image.new("RGBA", (2, 1), (255, 0, 0, 51)), [1, 0.8, 0.8]),
        (Image.new("I;16", (2, 1), 1000), [1000 / 65535] * 3),
    ],
    ids=["grey", "bilevel", "palette", "alpha", "16-bit"],
)
def test_every_mode_becomes_colours_from_zero_to_one(tmp_path, image, expected):
    assert colours(image, tmp_path / "a.png")[0, 1] == pytest.approx(expected)


def test_a_photograph_is_turned_as_its_camera_says(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # Turn a quarter clockwise, so that the left pixel goes to the top.
    image = Image.fromarray(np.array([[255, 0]], np.uint8))
    assert colours(image, tmp_path / "a.png", exif=exif)[..., 0].tolist() == [[1], [0]]


def test_a_file_that_is_no_picture_is_refused(write):
    with pytest.raises(DiagnosticError, match="cannot be read as a picture"):
        load_image(ImageConfig(path=write("t,x\n")))
