import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.local_engine import start


@pytest.fixture(scope="package")
def smol_engine(smol):
    return start(smol)[0]


@pytest.fixture(scope="package")
def smol_tokenizer(smol):
    return AutoTokenizer.from_pretrained(smol)


@pytest.fixture(scope="package")
def reference(smol):
    return AutoModelForCausalLM.from_pretrained(smol, dtype=torch.float32)


@pytest.fixture
def builds(monkeypatch):
    """The name and hash of each compiled variant of a Triton kernel that is launched."""
    seen, function = set(), pytest.importorskip("triton").JITFunction
    launch = function.run

    def watched(*args, **kwargs):
        kernel = launch(*args, **kwargs)
        seen.add((kernel.name, kernel.hash))
        return kernel

    monkeypatch.setattr(function, "run", watched)
    return seen
