"""A picture as a table: a row for each pixel, with its place and its colour."""

import warnings
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from node_cli.data.config import ImageConfig
from node_cli.data.dataset import TRAIN, VALIDATION, Dataset, Floats, Trajectory
from node_cli.data.splits import check_share, held_count
from node_cli.diagnostic import DiagnosticError, bad_config, bad_data

DEFAULT_SHAPE = (100, 200)
MAX_PIXELS = 25_000_000
CHANNELS = ("red", "green", "blue")


def load_image(config: ImageConfig, seed: int = 0) -> Dataset:
    """x runs from the left column to the right, and y from the top row to the bottom, both from 0 to 1."""
    check_share(config.validation)
    colours, notes = (_default_picture(), []) if config.path is None else _read(config.path)
    height, width = colours.shape[:2]
    x, y = _coordinates(height, width)
    columns = {"x": x.ravel(), "y": y.ravel()}
    columns |= {name: colours[..., index].flatten() for index, name in enumerate(CHANNELS)}
    count = height * width
    split = np.full(count, TRAIN, np.int8)
    if config.validation:
        held = np.random.default_rng(seed % 2**64).permutation(count)[: held_count(count, config.validation)]
        split[held] = VALIDATION
    name = Path(config.path).name if config.path else "built-in picture"
    summary = f"{name}: {width} × {height} pixels, {np.count_nonzero(split):,} held out"
    pixels = Trajectory("0", 0.0, np.arange(count, dtype=np.float64), split, columns, file=config.path)
    return Dataset([pixels], notes=(summary, *notes), image_shape=(height, width))


def _coordinates(height: int, width: int) -> tuple[Floats, Floats]:
    x, y = np.meshgrid(np.linspace(0.0, 1.0, width), np.linspace(0.0, 1.0, height))
    return x, y


def _default_picture() -> Floats:
    x, y = _coordinates(*DEFAULT_SHAPE)
    return np.stack([np.cos(2 * x) ** 2, np.zeros_like(x), np.cos(x + y) ** 2], axis=-1)


def _read(path: str) -> tuple[Floats, list[str]]:
    if not Path(path).is_file():
        raise bad_config("dataset.path", f"There is no file {path}.", "Check the path to the picture.")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # Our own limit is lower.
            with Image.open(path) as image:
                if image.width * image.height > MAX_PIXELS:
                    raise _too_large(path)
                count = getattr(image, "n_frames", 1)
                colours, notes = _colours(ImageOps.exif_transpose(image) or image, path)
    except Image.DecompressionBombError:
        raise _too_large(path) from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise bad_data(f"This cannot be read as a picture: {error}.", "Save it as PNG.", path) from None
    return colours, notes + ([f"only the first of {count} frames is used"] if count > 1 else [])


def _too_large(path: str) -> DiagnosticError:
    return bad_data(f"The picture has more than {MAX_PIXELS:,} pixels.", "Scale it down.", path)


def _colours(image: Image.Image, path: str) -> tuple[Floats, list[str]]:
    if image.mode.startswith(("I", "F")):  # Pillow's conversion to RGB would clip these at 255.
        full = 1.0 if image.mode == "F" else 65535.0
        grey = np.asarray(image, dtype=np.float64) / full
        if not ((grey >= 0) & (grey <= 1)).all():
            message = f"The picture has values outside 0 to {full:g}."
            raise bad_data(message, "Save it with 8 or 16 bits a channel.", path)
        return np.repeat(grey[..., None], 3, axis=-1), []
    if not image.has_transparency_data:
        return np.asarray(image.convert("RGB"), dtype=np.float64) / 255, []
    rgba = np.asarray(image.convert("RGBA"), dtype=np.float64) / 255
    alpha = rgba[..., 3:]
    notes = ["transparent pixels are laid over white"] if (alpha < 1).any() else []
    return rgba[..., :3] * alpha + (1 - alpha), notes
