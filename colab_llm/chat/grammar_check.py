"""Compiles a grammar in a process of its own, before the engine is given it.

A long chain of $ref overflows llguidance's stack, which would kill the server or the engine, and
only a process can be held to a time limit.
"""

import atexit
import contextlib
import json
import os
import re
import select
import signal
import subprocess
import sys
from collections.abc import Sequence
from functools import lru_cache
from queue import Empty, Full, LifoQueue
from typing import NamedTuple

from colab_llm.errors import BusyError, RequestError

MAX_BYTES = 256 * 1024
MAX_CPU_SECONDS = 0.5
_PATIENCE_SECONDS = 20

# Its stack is smaller than the engine's, so that what passes here has room to spare there.
_PROGRAM = """
import json, resource, signal, sys, threading
from concurrent.futures import ThreadPoolExecutor
sys.path[:] = sys.argv[1:]
from llguidance import LLMatcher

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
threading.stack_size(1 << 20)
thread = ThreadPoolExecutor(1)
for line in sys.stdin:
    seconds, grammars = json.loads(line)
    signal.setitimer(signal.ITIMER_PROF, seconds)
    errors = [error[:300] for error in thread.map(LLMatcher.validate_grammar, grammars)]
    signal.setitimer(signal.ITIMER_PROF, 0)
    print(json.dumps(errors), flush=True)
"""
_UNSUPPORTED = re.compile(
    r'Unimplemented keys: \[.*?"(uniqueItems|contains|m..Contains|not|if|then|else|propertyNames'
    r'|dependent(?:Required|Schemas)|dependencies|unevaluated(?:Items|Properties))"'
)
# llguidance's own messages quote the schema, so they are told by these signs and not passed on.
_CAUSES = {
    "Resource '": "a $ref points outside the schema. Put its target under $defs",
    "Pointer '": "a $ref points at nothing. Put its target under $defs",
    "Unknown format": "a string has a format that is not supported. Remove it, or give a pattern",
    "oneOf": "the cases of a oneOf may overlap. Use anyOf",
    "nsatisfiable": "no answer can satisfy it. Check its bounds and required keys",
    "regex": "a regular expression is invalid, or has a lookaround or a backreference. Mend it",
    "too large": "it is too complex. Simplify it",
}


class GrammarFault(NamedTuple):
    cause: str  # with the next step, and no word of the grammar
    is_limit: bool = False  # of size, time or depth, and so of no one part


def refusal(subject: str, fault: GrammarFault, param: str) -> RequestError:
    return RequestError(
        f"The schema or pattern in {subject} cannot be compiled: {fault.cause}.", param
    )


def fault_in(grammar: str) -> GrammarFault | None:
    if len(grammar.encode(errors="replace")) > MAX_BYTES:
        return GrammarFault(f"it is larger than {MAX_BYTES // 1024} KiB. Shorten it", True)
    return _remembered_fault(grammar)


def faults_in(grammars: Sequence[str]) -> list[GrammarFault | None]:
    """All of them share one time limit."""
    try:
        return _check(grammars)
    except OSError:  # a timeout too
        raise BusyError("The server is too busy to compile a schema. Try again.") from None


@lru_cache(64)
def _remembered_fault(grammar: str) -> GrammarFault | None:
    return faults_in([grammar])[0]


# To start a process costs a hundred times as much as to compile a small schema, so two are kept.
_idle: "LifoQueue[subprocess.Popen[bytes]]" = LifoQueue(2)


def _check(grammars: Sequence[str]) -> list[GrammarFault | None]:
    checker = _take_checker()
    assert checker.stdin and checker.stdout
    clean = [grammar.encode(errors="replace").decode() for grammar in grammars]
    try:
        checker.stdin.write(json.dumps([MAX_CPU_SECONDS, clean]).encode() + b"\n")
        checker.stdin.flush()
        replies = select.poll()
        replies.register(checker.stdout)
        if not replies.poll(_PATIENCE_SECONDS * 1000):
            raise TimeoutError
        reply = checker.stdout.readline()
    except OSError:
        _end(checker)
        raise
    if not reply:
        timed_out = checker.wait() == -signal.SIGPROF
        _end(checker)
        cause = f"takes more than {MAX_CPU_SECONDS} s" if timed_out else "is too deeply nested"
        return [GrammarFault(f"it {cause}. Simplify it", is_limit=True)] * len(grammars)
    try:
        _idle.put_nowait(checker)
    except Full:
        _end(checker)
    return [_fault_of(error) if error else None for error in json.loads(reply)]


def _take_checker() -> "subprocess.Popen[bytes]":
    with contextlib.suppress(Empty):
        while (checker := _idle.get_nowait()).poll() is not None:
            _end(checker)
        return checker
    return subprocess.Popen(  # it ends with its input, and so with the server
        [sys.executable, "-P", "-c", _PROGRAM, *sys.path],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env={name: os.environ[name] for name in ("LD_LIBRARY_PATH",) if name in os.environ},
        start_new_session=True,  # a notebook's interrupt goes to the whole group
    )


def _end(checker: "subprocess.Popen[bytes]") -> None:
    with contextlib.suppress(OSError), checker:
        checker.kill()


@atexit.register
def _end_idle_checkers() -> None:
    while not _idle.empty():
        _end(_idle.get_nowait())


def _fault_of(error: str) -> GrammarFault:
    error = error.partition("\n   ")[0]
    if keyword := _UNSUPPORTED.search(error):
        return GrammarFault(f"the keyword {keyword[1]} is not supported. Remove it")
    causes = (cause for sign, cause in _CAUSES.items() if sign in error)
    unknown = "it is not valid. Check it against JSON Schema or Rust's regex syntax"
    return GrammarFault(next(causes, unknown))
