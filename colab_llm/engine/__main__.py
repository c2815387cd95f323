import contextlib
import gc
import importlib
import os
import signal
import sys

from colab_llm.engine.worker.link import Link

gc.disable()  # imports make no garbage, and would spend a fifth of their time looking for it
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits "ignore"
link = Link(int(sys.argv[1]))  # before the slow imports, so that the server's end is seen at once
with contextlib.suppress(KeyboardInterrupt, ConnectionError):
    worker = importlib.import_module(sys.argv[2])
    gc.freeze()
    gc.enable()
    worker.work(link)
os._exit(0)  # a poisoned GPU or a busy thread can hang the interpreter's own exit
