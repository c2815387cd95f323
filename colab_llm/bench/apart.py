"""Runs a function in a process of its own, which shares no GIL with a server and frees its GPU."""

import contextlib
import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import ParamSpec, TypeVar

from colab_llm.errors import ColabLLMError
from colab_llm.notebook.clicks import wait_until
from colab_llm.processes.environment import inherited

P = ParamSpec("P")
T = TypeVar("T")


def apart(function: Callable[P, T], *arguments: P.args, **named: P.kwargs) -> T:
    """In a notebook, the panel's buttons work meanwhile."""
    work = pickle.dumps((function, arguments, named))  # sent as input: no key is in a process list
    child = subprocess.Popen(
        [sys.executable, "-P", "-m", "colab_llm.bench"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env=inherited() | {"PYTHONPATH": os.pathsep.join(path or os.curdir for path in sys.path)},
    )
    with child, ThreadPoolExecutor(1) as pool:
        try:
            talk = pool.submit(child.communicate, work)
            wait_until(talk.done)
        finally:
            child.kill()
    output, errors = talk.result()
    if child.returncode:
        cause = errors.decode(errors="replace").strip().rpartition("\n")[2]
        raise ColabLLMError(f"The measuring process failed: {cause or child.returncode}")
    result: T | ColabLLMError = pickle.loads(output)
    if isinstance(result, ColabLLMError):
        raise result
    return result


def answer() -> None:
    with contextlib.redirect_stdout(sys.stderr):
        function, arguments, named = pickle.load(sys.stdin.buffer)
        try:
            result = function(*arguments, **named)
        except ColabLLMError as error:
            result = error
    pickle.dump(result, sys.stdout.buffer)
