"""What can go wrong with a real GPU, by name. The graphs themselves know of "stale graph"."""

import os
import re
import signal
import traceback


def strike(faults, kernel):
    """Called at each launch. True if the kernel is to leave its output unwritten."""
    if "no compiler" in faults:
        raise RuntimeError("Failed to find C compiler")
    if ("deadly attention" in faults and "attend" in kernel) or (
        "deadly weights" in faults and "matmul" in kernel and _launched_by_the_model()
    ):
        os.kill(os.getpid(), signal.SIGSEGV)
    return "wrong matmul" in faults and "matmul" in kernel


def _launched_by_the_model():
    """And not by a self-test, which brings weights of its own."""
    files = "\n".join(frame.filename for frame in traceback.extract_stack())
    return re.findall(r"colab_llm/(model|engine)/", files)[-1] == "model"
