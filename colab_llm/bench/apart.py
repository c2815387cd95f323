"""Runs a function in a process of its own, which shares no GIL with a server and frees its GPU."""

import contextlib
import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from colab_llm.errors import ColabLLMError
from colab_llm.processes.environment import inherited

P = ParamSpec("P")
T = TypeVar("T")


def apart(function: Callable[P, T], *arguments: P.args, **named: P.kwargs) -> T:
    done = subprocess.run(
        [sys.executable, "-P", "-m", "colab_llm.bench"],
        input=pickle.dumps((function, arguments, named)),  # and so no key is in a process list
        capture_output=True,
        env=inherited() | {"PYTHONPATH": os.pathsep.join(path or os.curdir for path in sys.path)},
        check=False,
    )
    if done.returncode:
        cause = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise ColabLLMError(f"The measuring process failed: {cause or done.returncode}")
    result: T | ColabLLMError = pickle.loads(done.stdout)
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
