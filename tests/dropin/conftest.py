import warnings

import pytest
import torch

import node_cli
from node_cli.compiler import toolchain
from node_cli.dropin import sites


@pytest.fixture(autouse=True)
def afresh():
    torch.manual_seed(0)
    sites._sites.clear()
    with warnings.catch_warnings():
        warnings.simplefilter("error", node_cli.FallbackWarning)
        yield


@pytest.fixture
def sources(monkeypatch):
    """The distinct C files that are asked for, whether or not they are cached."""
    seen, path_of = set(), toolchain._cached_path
    monkeypatch.setattr(toolchain, "_cached_path", lambda text, *rest: seen.add(text) or path_of(text, *rest))
    return seen
