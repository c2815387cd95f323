"""The engine process from start to end."""

import gc
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, NoReturn, get_args

import psutil
import torch

from colab_llm.engine.messages import Boot, Failed, Heartbeat, Located, Progress
from colab_llm.engine.worker.link import Link
from colab_llm.engine.worker.outbox import Outbox
from colab_llm.engine.worker.paging import CachePager
from colab_llm.engine.worker.threads import ThreadGovernor
from colab_llm.errors import ColabLLMError, EngineError, SettingsError
from colab_llm.hub import downloads
from colab_llm.hub.plan import Plan, plan_model
from colab_llm.kernels.device import Device
from colab_llm.memory import Memory
from colab_llm.settings import Level

if TYPE_CHECKING:
    from colab_llm.engine.engine import Engine
    from colab_llm.engine.worker.startup import Startup

HEARTBEAT_SECONDS = 1.0
GPU_PATIENCE, CPU_PATIENCE = 60, 900  # seconds for one step, far above the slowest sound one


def work(link: Link) -> None:
    """Serve until the server goes. After any failure a GPU is past trust, so the process ends."""
    # With this package, transformers fetches code from the Hub for some families, and runs it.
    sys.modules.setdefault("kernels", None)  # type: ignore[arg-type]
    try:
        with torch.inference_mode():
            _serve(link, link.next())
    except Exception as error:
        traceback.print_exc()
        if not isinstance(error, ColabLLMError):
            summary = traceback.format_exception_only(error)[0].strip().partition("\n")[0]
            error = EngineError(summary[:200])
        link.say(Failed(error))


def _serve(link: Link, boot: Boot) -> None:
    device = Device.select(boot.settings.device)
    dtype = device.dtype(boot.settings.dtype)
    level = _level(boot, device, dtype)
    plan = plan_model(boot.settings, device, dtype)
    fine_tune = plan.fine_tune.source.folder if plan.fine_tune else None
    adapters = tuple((each.name, each.source.folder) for each in plan.adapters)
    link.say(Located(plan.name, plan.source.folder, plan.notes, fine_tune, adapters))
    downloaded = threading.Event()
    preparing = ThreadPoolExecutor(1).submit(_prepare, link, boot, level, plan, downloaded)
    for each in plan.downloads:
        downloads.download(
            each.source, each.files, lambda done: link.say(Progress("downloading", done))
        )
    downloaded.set()
    engine, ready = preparing.result().run(plan)
    gc.freeze()  # or each full collection would stall all streams while it walks torch's objects
    link.say(ready)
    _run_steps(engine, link)


def _run_steps(engine: "Engine", link: Link) -> NoReturn:
    """Messages in, a step, outputs out."""
    next_heartbeat, kernels = 0.0, engine.runner.model.kernels
    is_gpu = engine.runner.device.type == "cuda"
    governor, threads = ThreadGovernor(1 if is_gpu else torch.get_num_threads()), 0
    outbox, pager = Outbox(link.say), CachePager(engine.runner.cache, engine.scheduler.pool)
    while True:
        if threads != (threads := governor.threads()):
            kernels.use_threads(threads)
        if time.monotonic() >= next_heartbeat:
            link.say(_heartbeat(engine))
            next_heartbeat = time.monotonic() + HEARTBEAT_SECONDS
        has_work = not engine.idle or (not is_gpu and pager.page_in())
        for message in link.arrived(wait=0 if has_work else HEARTBEAT_SECONDS):
            outbox.flush()  # the next step may be a long prefill
            engine.receive(message)
        outbox.add(engine.step())


def _heartbeat(engine: "Engine") -> Heartbeat:
    runner, scheduler = engine.runner, engine.scheduler
    if runner.device.type == "cuda":
        free, total = torch.cuda.mem_get_info(runner.device)
        used, patience = total - free - scheduler.pool.free * runner.block_bytes, GPU_PATIENCE
    else:
        used, patience = psutil.Process().memory_info().rss, CPU_PATIENCE
        total = psutil.virtual_memory().total
    return Heartbeat(Memory(used, total, scheduler.pool.held, scheduler.preemptions), patience)


def _prepare(
    link: Link, boot: Boot, level: Level, plan: Plan, downloaded: threading.Event
) -> "Startup":
    """What the download hides: the import of transformers' model code, and the compiler."""
    from colab_llm.engine.worker.startup import Startup

    device = Device.select(boot.settings.device)  # CUDA's current device is a thread's own
    startup = Startup(boot.settings, device, level, link.say)
    if not downloaded.is_set():
        with torch.inference_mode():
            startup.compile_ahead(plan, downloaded)
    return startup


def _level(boot: Boot, device: Device, dtype: torch.dtype) -> Level:
    (levels, limit), wanted = device.levels(dtype), boot.settings.kernels
    if wanted == "auto":
        ladder = get_args(Level)
        below = ladder[ladder.index(boot.failed) + 1 :] if boot.failed else ladder
        return next(level for level in levels if level in below)
    if wanted not in levels:
        raise SettingsError(f"--kernels {wanted} cannot run here: {limit}. Use --kernels auto.")
    return wanted
