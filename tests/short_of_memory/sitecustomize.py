"""On PYTHONPATH, makes SIGUSR1 have an engine run out of memory in its next step, as a GPU does."""

import signal
import sys


def run_out(*_, **__):
    import torch

    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 20.00 MiB.")


def arm(*_):
    sys.modules["colab_llm.engine.model_runner"].ModelRunner.hidden_states = run_out


if "colab_llm.engine" in sys.orig_argv:
    signal.signal(signal.SIGUSR1, arm)
