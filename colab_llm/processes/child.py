"""A program as a child process: heard line by line, and never left behind."""

import asyncio
import contextlib
import os
import re
import signal
import socket
from asyncio.subprocess import DEVNULL, PIPE, STDOUT, Process
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from dataclasses import dataclass

from colab_llm.errors import ProgramError

_GRACE_SECONDS = 1.2
# `read` returns when our end of its pipe closes, which even SIGKILL brings about. Linux's
# parent-death signal would need a preexec_fn, which is unsafe among threads, and it would miss
# what a wrapper script starts.
_WATCHDOG = 'read -r _; kill -s KILL -- "-$1"; shift; rm -f -- "$@"'


@dataclass(frozen=True)
class Child:
    process: Process
    heard: asyncio.Task[None]  # done when it has ended and its last line has been heard

    @property
    def exit_code(self) -> int | None:
        return self.process.returncode

    @property
    def end(self) -> str | None:
        """How it ended, to follow the program's name in a sentence."""
        if (code := self.exit_code) is None:
            return None
        return f"was ended by signal {-code}" if code < 0 else f"exited with code {code}"

    async def outlives(self, seconds: float) -> bool:
        """Wait that long, or until the program has ended and its last line has been heard."""
        done, _ = await asyncio.wait([self.heard], timeout=seconds)
        return not done


def redact(text: str, token: str | None) -> str:
    if not token:
        return text
    # A token pasted with quotes or a command around it is echoed escaped, so its parts go too.
    for secret in (token, *re.findall(r"[\w+/=-]{8,}", token)):
        text = text.replace(secret, "[token]")
    return text


@contextlib.asynccontextmanager
async def running(
    arguments: Sequence[str],
    environment: Mapping[str, str],
    hear: Callable[[str], None],
    files: Sequence[str] = (),
    lifeline: socket.socket | None = None,
) -> AsyncIterator[Child]:
    """Run a program for the length of the block. If we are killed it ends too, and `files` go.

    A child that is handed a `lifeline` ends by itself when the other end closes. Any other has a
    watchdog.
    """
    handed = [lifeline.fileno()] if lifeline else []
    process = await _start(arguments, environment, DEVNULL, PIPE, handed)
    heard = asyncio.create_task(_listen(process, hear))
    watchdog = None
    try:
        if lifeline:
            lifeline.close()  # or our copy would hide the child's end from us
        else:
            watch = ["/bin/sh", "-c", _WATCHDOG, "watchdog", str(process.pid), *files]
            watchdog = await _start(watch, {"PATH": os.defpath}, PIPE, DEVNULL)
        yield Child(process, heard)
    finally:
        try:
            await _end(process, watchdog)
        finally:
            heard.cancel()


async def output_of(arguments: Sequence[str], environment: Mapping[str, str]) -> list[str]:
    """The lines of a short run. Raises ProgramError if it fails."""
    lines: list[str] = []
    async with running(arguments, environment, lines.append) as child:
        if await child.outlives(60) or child.exit_code:
            last_words = f" ({lines[-1][:300]})" if lines else ""
            raise ProgramError(f"{' '.join(arguments)} {child.end or 'hung'}{last_words}.")
    return lines


async def _start(
    arguments: Sequence[str],
    environment: Mapping[str, str],
    stdin: int,
    stdout: int,
    descriptors: Sequence[int] = (),
) -> Process:
    try:
        # A notebook's interrupt goes to the whole process group, hence the new session.
        return await asyncio.create_subprocess_exec(
            *arguments,
            env=environment,
            stdin=stdin,
            stdout=stdout,
            stderr=STDOUT,
            pass_fds=descriptors,
            start_new_session=True,
        )
    except OSError as error:
        raise ProgramError(
            f"Cannot run {arguments[0]}: {error.strerror}. "
            "Check that it is an executable built for this machine.",
            final=True,
        ) from None


async def _listen(process: Process, hear: Callable[[str], None]) -> None:
    assert process.stdout
    while not process.stdout.at_eof():
        with contextlib.suppress(ValueError):  # a line past the reader's limit is dropped
            if line := (await process.stdout.readline()).decode(errors="replace").strip():
                hear(line)
    await process.wait()


async def _end(process: Process, watchdog: Process | None) -> None:
    try:
        # Asked first, so that it can free what it holds elsewhere, such as a tunnel's name.
        _signal_group(process, signal.SIGTERM)
        await _wait(process)
    finally:
        _signal_group(process, signal.SIGKILL)
        if watchdog:
            _signal_group(watchdog, signal.SIGKILL)
            await _wait(watchdog)
        await _wait(process)


def _signal_group(leader: Process, number: signal.Signals) -> None:
    # macOS answers with EPERM for a group that holds only zombies.
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader.pid, number)


async def _wait(process: Process) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_GRACE_SECONDS):
            await process.wait()
