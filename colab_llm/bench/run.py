"""`bench()`: from a model, a server or a URL to a report."""

from __future__ import annotations

import contextlib
import math
import re
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from colab_llm.bench.apart import apart
from colab_llm.bench.bandwidth import Traffic, traffic
from colab_llm.bench.client import Endpoint, ReplyError, printable
from colab_llm.bench.load import Load
from colab_llm.bench.memory import is_local, listener, watching
from colab_llm.bench.options import BenchOptions
from colab_llm.bench.progress import showing
from colab_llm.bench.report import HEADING, Report, ResultRow
from colab_llm.bench.schedule import expected_seconds
from colab_llm.errors import ColabLLMError, SettingsError
from colab_llm.hosting import Secrets
from colab_llm.notebook.messages import errors_as_one_line
from colab_llm.settings import Settings, flag

if TYPE_CHECKING:
    from colab_llm.server import Server
    from colab_llm.server.state import State

# With a URL, these say which weights are behind it, for the share of the bandwidth.
_OF_THE_WEIGHTS = {"repo_id", "revision", "model_basename", "quantize", "device", "dtype"}
_SERVER_URL = re.compile(r"\s*https?://(?!(www\.)?(huggingface|hf)\.co/)", re.IGNORECASE)


@errors_as_one_line()
def bench(target: Server | str | PathLike[str] | None = None, **options: Any) -> Report:
    """Measure the handle that `serve()` gave, a server's URL, or a model, which is started for it.

    `options` are the flags of `colab-llm bench`, with underscores. Rows are printed as they come,
    and the figures and a plot are written to files. After an interrupt it returns the rows that
    had ended, if there are any. Raises ColabLLMError.
    """
    options = {name: value for name, value in options.items() if value not in ("", None)}
    if isinstance(target, str | PathLike):
        options["url" if _SERVER_URL.match(str(target)) else "repo_id"], target = target, None
    own = {name: options.pop(name) for name in BenchOptions.model_fields.keys() & options.keys()}
    work = BenchOptions.parse(**own)
    with _reached(target, work, options) as (endpoint, settings):
        report = _measure(endpoint, settings, work)
    files = Path(f"{work.output}.json"), Path(f"{work.output}.png")
    try:
        report.save(*files)
    except OSError as error:
        raise SettingsError(f"{error.filename}: {error.strerror}. Check --output.") from None
    print(*report.notes, f"Wrote {files[0]} and {files[1]}.", sep="\n")
    return report


@contextlib.contextmanager
def _reached(
    server: Server | None, work: BenchOptions, options: dict[str, Any]
) -> Iterator[tuple[Endpoint, Settings | None]]:
    """Where to ask, and the options that tell which weights answer, if those are known."""
    if work.url and not server:
        settings = Settings.parse(**options) if options else None
        _refuse(options.keys() - (_OF_THE_WEIGHTS if is_local(work.url) else set()))
        secrets = Secrets()
        key = secrets.get("COLAB_LLM_BENCH_KEY")
        if is_local(work.url):  # the owner's key is for no other machine to see
            key = key or secrets.get("COLAB_LLM_API_KEY")
        if key and not re.fullmatch(r"[ -~]+", key):
            raise SettingsError("The key has characters that no header can hold. Set it again.")
        yield Endpoint(work.url, key, work.model), settings
        return
    with contextlib.ExitStack() as stack:
        if server:
            _refuse({*options, *(["url"] if work.url else [])})
        else:
            server = stack.enter_context(_started(options))
        yield Endpoint(f"{server.local_url}/v1", server.api_key, work.model), server.settings


def _refuse(names: set[str]) -> None:
    if names:
        raise SettingsError(
            f"{flag(min(names))} cannot apply to a server that is running. Drop it."
        )


def _started(options: dict[str, Any]) -> Server:
    from colab_llm.server import Server

    said = set[str]()

    def show(state: State) -> None:
        for line in (*state.notes, f"The server is {state.status.stage}."):
            if line not in said and state.status.stage not in ("failed", "stopped"):
                said.add(line)
                print(line, flush=True)

    quiet = {"port": 0, "tunnel": "none", "speculate": "draft_model" in options}
    return Server(Settings.parse(**quiet | options)).start(show)


def _measure(endpoint: Endpoint, settings: Settings | None, work: BenchOptions) -> Report:
    deadline = time.monotonic() + work.time_limit
    with showing("Warming up"):
        load = apart(Load.on, endpoint)
    report = Report(printable(load.endpoint.model), load.endpoint.url, None, None)
    with showing("Measuring the memory's speed"):
        reads = _traffic(settings, [_context(size, work) for size in work.prompts], report.notes)
    if reads:
        report.device, report.bandwidth_bytes_per_second = reads.device, reads.bytes_per_second
    print(report.title, HEADING, sep="\n", flush=True)
    try:
        _add_rows(report, load, reads, work, deadline)
    except KeyboardInterrupt:
        if not report.rows:
            raise
        report.interrupted = True
        report.notes.append("Interrupted. The rows that had ended are kept.")
    report.rows.sort(key=lambda row: (row.prompt, row.users))
    report.notes += _caveats(report.rows, work.tokens)
    return report


def _add_rows(
    report: Report, load: Load, reads: Traffic | None, work: BenchOptions, deadline: float
) -> None:
    """With a deadline the quickest go first, for as long as the next is expected to end in time."""

    def seconds(case: tuple[int, int]) -> float:
        return work.rounds * expected_seconds(*case, work.tokens, report.rows)

    left = [(users, prompt) for prompt in work.prompts for users in work.users]
    total = len(left)
    while left:
        users, prompt = case = left[0] if math.isinf(deadline) else min(left, key=seconds)
        if report.rows and time.monotonic() + seconds(case) > deadline:
            cases = ", ".join(f"{users} x {prompt}" for users, prompt in left)
            report.notes.append(
                f"Left out, to end in about {work.time_limit:.0f} s (users x prompt): {cases}. "
                "The seconds option gives it longer."
            )
            return
        left.remove(case)
        with showing(f"Row {total - len(left)} of {total}: {users} x {prompt} tokens"):
            row = apart(_row, load, users, prompt, work)
        if reads and row.speed and (rate := row.speed.decode_tokens_per_second):
            row = replace(row, bandwidth_share=reads.share(users, _context(prompt, work), rate))
        report.rows.append(row)
        print(row.line(), flush=True)


def _context(prompt: int, work: BenchOptions) -> int:
    return prompt + work.tokens // 2  # at an answer's middle


def _traffic(settings: Settings | None, contexts: list[int], notes: list[str]) -> Traffic | None:
    try:
        if (
            settings
            and not settings.upstream
            and settings.engine == "auto"
            and settings.replicas == 1
        ):
            reads = apart(traffic, settings, contexts, Secrets().get("HF_TOKEN"))
            if reads.weights is None:
                notes.append("No share of the bandwidth: a step reads only some of the experts.")
            return reads
        why = "it needs one engine on this machine, and its model as --repo-id."
    except ColabLLMError as error:
        why = str(error)
    notes.append(f"No share of the bandwidth: {why}")
    return None


def _row(load: Load, users: int, prompt: int, work: BenchOptions) -> ResultRow:
    try:
        with watching(listener(load.endpoint.url)) as peak:
            speed = load.measure(users, prompt, work.tokens, work.rounds)
    except ReplyError as error:
        return ResultRow(users, prompt, error=str(error))
    return ResultRow(users, prompt, speed, peak.ram, peak.gpu)


def _caveats(rows: Sequence[ResultRow], tokens: int) -> Iterator[str]:
    speeds = [row.speed for row in rows if row.speed]
    if any(speed.decode_tokens_per_second is None for speed in speeds):
        yield "Where decode is -, there was no time at which all users were being answered."
    if any(speed.prompt_tokens is None for speed in speeds):
        yield "The server reports no usage, so words and pieces were counted in place of tokens."
    elif any(speed.output_tokens < tokens for speed in speeds):
        yield f"Some answers ended before {tokens} tokens, which lowers the total speed."
