"""On PYTHONPATH, gives each engine process a simulated T4 with the faults in T4_FAULTS."""

import os
import sys

if any(word.startswith("colab_llm.engine") for word in sys.orig_argv):
    from tests.simulated_t4.device import SimulatedT4

    plugged_in = SimulatedT4(faults=os.environ.get("T4_FAULTS", "").split(",")).plugged_in()
    plugged_in.__enter__()
