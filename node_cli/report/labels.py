"""Text for matplotlib that needs no mathtext and only glyphs that the fonts have."""

import re
from collections.abc import Mapping
from functools import cache

from matplotlib import font_manager

from node_cli.checks.render import printable
from node_cli.report.digest import trajectory_name

_BUNDLED = "DejaVu Sans"
_OTHER_SCRIPTS = (
    "Noto Sans CJK SC",
    "Noto Sans CJK JP",
    "Hiragino Sans",
    "Microsoft YaHei",
    "Arial Unicode MS",
    "WenQuanYi Zen Hei",
)
_RAISED = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")


def label(text: str, longest: int = 36) -> str:
    """A character that no font has is written as its code, since boxes would all look alike."""
    text = printable(text)
    if not text.isascii():
        text = "".join(c if ord(c) in _glyphs() else c.encode("unicode_escape").decode() for c in text)
    tail = longest // 3  # Long names often differ only at their ends.
    return text if len(text) <= longest else f"{text[: longest - 1 - tail]}…{text[-tail:]}"


def in_unit(name: str, unit: str | None) -> str:
    return f"{name} ({unit})" if unit and unit not in re.findall(r"[(\[](.*?)[)\]]", name) else name


def trajectory_labels(covariates: Mapping[str, Mapping[str, float]]) -> list[str]:
    """By id. One that is only a number gets the covariates that vary, if there are one or two."""
    every, numbered = list(covariates.values()), all(name.isdigit() for name in covariates)
    varied = [name for name in every[0] if numbered and any(each[name] != every[0][name] for each in every)]
    if not 0 < len(varied) <= 2:
        return list(map(trajectory_name, covariates))
    values = (", ".join(f"{name} = {each[name]:.4g}" for name in varied) for each in every)
    return [f"{name}: {text}" for name, text in zip(covariates, values, strict=True)]


def log_tick_labels(values: list[float]) -> list[str]:
    """The labels of a logarithmic axis, in Unicode: mathtext takes longer to start than a plot to draw."""
    plain = all(1e-3 <= abs(value) < 1e5 for value in values if value)
    return [f"{value:g}" if plain or not value else _power_of_ten(value) for value in values]


def _power_of_ten(value: float) -> str:
    digits, exponent = f"{value:.2e}".split("e")
    factor = "" if float(digits) == 1 else f"{float(digits):g}×"
    return f"{factor}10{str(int(exponent)).translate(_RAISED)}"


@cache
def font_families() -> tuple[str, ...]:
    installed = {font.name for font in font_manager.fontManager.ttflist if font.weight in (400, "normal")}
    return (_BUNDLED, *[name for name in _OTHER_SCRIPTS if name in installed][:1])


@cache
def _glyphs() -> frozenset[int]:
    paths = (font_manager.findfont(font_manager.FontProperties(family=[name])) for name in font_families())
    return frozenset(code for path in paths for code in font_manager.get_font(path).get_charmap())
