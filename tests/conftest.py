import os
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from hypothesis import settings

from tests.simulated_t4 import engine_environment

HAS_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0)  # for tests that use the fixture `gpu` or `t4`

# Workers run side by side, and OpenMP's spinning threads would starve each other.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)

settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")

CHECKPOINTS = Path(__file__).parent / "checkpoints"


@pytest.fixture(scope="session", autouse=True)
def _apart_from_the_users_own_setup(tmp_path_factory):
    ours = ("COLAB_", "KAGGLE_", "NGROK_", "TUNNEL_")
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(ours)]:
            patch.delenv(name)
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture
def t4():
    """The simulated T4, in this process."""
    pytest.importorskip("triton")
    if HAS_GPU:
        pytest.skip("a process can have only one Triton driver")
    from tests.simulated_t4.device import SimulatedT4

    with SimulatedT4().plugged_in() as device:
        yield device


@pytest.fixture
def gpu(request):
    """A GPU in this process: the real one if there is one, else the simulated T4."""
    if not HAS_GPU:
        request.getfixturevalue("t4")
    return DEVICE


@pytest.fixture
def t4_engines(monkeypatch):
    """Call it, with any faults, to give a simulated T4 to each engine that a server starts."""
    pytest.importorskip("triton")

    def plug_in(*faults):
        for name, value in engine_environment(*faults).items():
            monkeypatch.setenv(name, value)

    return plug_in


@pytest.fixture(scope="session")
def tiny():
    return CHECKPOINTS / "gptq-4bit-g128-sym"


@pytest.fixture(scope="session")
def smol():
    return "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="session")
def smol_gptq(tmp_path_factory):
    from tests.gptq_writer import write_smol

    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "smol-gptq"
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            write_smol(folder)
    return folder
