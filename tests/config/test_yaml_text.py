import math

import pytest
import yaml

from node_cli.config import yaml_text
from node_cli.diagnostic import DiagnosticError


@pytest.mark.parametrize(
    ("text", "value"),
    [
        *[
            (word, word)
            for word in ("NO", "on", "off", "y", "yes", "nan", "e1", "1:30", "0x1F", "2020-01-01")
        ],
        ("true", True),
        ("False", False),
        ("null", None),
        ("", None),
        ("1e-4", 1e-4),
        ("-.5E3", -500.0),
        ("010", 10),
        ("1_000", 1000),
        ("-.inf", -math.inf),
        ("'1e-4'", "1e-4"),
        ("!!str 1", "1"),
    ],
)
def test_unquoted_scalars_avoid_the_surprises_of_yaml_1_1(write, text, value):
    read = yaml_text.read(write(f"key: {text}")).data["key"]
    assert (read, type(read)) == (value, type(value))


def test_keys_are_names_or_positions(write):
    data = yaml_text.read(write("{NO: 1, on: 2, null: 3, true: 4, χ: 5, 2: 6, '3': 7, 1e3: 8}")).data
    assert list(data) == ["NO", "on", "null", "true", "χ", 2, "3", "1e3"]


def test_anchors_and_merges_work_and_share_nothing(write):
    data = yaml_text.read(write("a: &k {init: 1, min: 0}\nb: {<<: *k, init: 2}\nc: *k")).data
    assert data["b"] == {"init": 2, "min": 0}
    assert data["c"] == data["a"] and data["c"] is not data["a"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_by_windows_editors_are_read(tmp_path, encoding):
    (tmp_path / "a.yaml").write_bytes("a:\r\n  χ: 1\r\n".encode(encoding))
    assert yaml_text.read(tmp_path / "a.yaml").data == {"a": {"χ": 1}}


@pytest.mark.parametrize(
    ("text", "line", "fragment"),
    [
        ("a: 1\nb: 2\na: 3", 3, "first is on line 1"),
        ("a: 1\nb: [max(a, b)]", 2, "needs quotes"),
        ("a: 1\nb: {v: where(a, b, c)}", 2, "needs quotes"),
        ("a: 1\nb: {v: -g - drag[0]}", 2, "needs quotes"),
        ("a: 1\nb: [x, n[0]]", 2, "needs quotes"),
        ("a: 1\nb: {p: ${seed}}", 2, "needs quotes"),
        ("a: 1\nb: {init:1}", 2, "space after the colon"),
        ("a: 1\nb:2\nc: 3", 2, "space after the colon"),
        ("a: [1, 2\nb: 3\nc: 4", 1, "Close the bracket"),
        ("a: 'x\nb: 3", 1, "Close the bracket or quote"),
        ("a:\n\tb: 1", 2, "tabs"),
        ("a:\n    b: 1\n  c: 2", 3, "indentation"),
        ("a: !x 1", 1, "quotes"),
        ("a: 1\nb: \x01", 2, "control character"),
        ("- 1", 1, "not a config file"),
        ("a: &a [*a]", None, "refers to itself"),
    ],
)
def test_broken_yaml_is_named_by_line_with_its_fix(write, text, line, fragment):
    with pytest.raises(DiagnosticError) as caught:
        yaml_text.read(write(text))
    assert caught.value.diagnostic.line == line
    assert fragment in str(caught.value)


def test_a_legacy_encoding_is_named_by_line(tmp_path):
    (tmp_path / "a.yaml").write_bytes("a: 1\nb: µ".encode("latin-1"))
    with pytest.raises(DiagnosticError, match=r"not UTF-8.*\n.*a\.yaml:2"):
        yaml_text.read(tmp_path / "a.yaml")


def test_dumped_text_reads_back_here_and_in_plain_yaml(write):
    words = ["NO", "null", "1e-4", "010", "1:30", "", "max(a", "a: b", "χ", "<<", "2", "~", " x"]
    data = {"words": words, "keys": dict.fromkeys([*words, 7], 1), "numbers": [1e-20, 3, math.inf]}
    text = yaml_text.dump(data)
    assert yaml_text.read(write(text)).data == data == yaml.safe_load(text)
