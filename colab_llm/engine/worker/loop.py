"""The engine's life once it is ready: messages in, a step, outputs out."""

import time
from typing import NoReturn

import psutil
import torch

from colab_llm.engine.engine import Engine
from colab_llm.engine.messages import Pulse
from colab_llm.engine.worker.link import Link
from colab_llm.memory import Memory

PULSE_SECONDS = 1.0
GPU_PATIENCE, CPU_PATIENCE = 60, 900  # seconds for one step, far above the slowest sound one


def serve(engine: Engine, link: Link) -> NoReturn:
    next_pulse = 0.0
    while True:
        if time.monotonic() >= next_pulse:
            link.say(_pulse(engine))
            next_pulse = time.monotonic() + PULSE_SECONDS
        for message in link.arrived(wait=PULSE_SECONDS if engine.idle else 0):
            engine.receive(message)
        if outputs := engine.step():
            link.say(outputs)


def _pulse(engine: Engine) -> Pulse:
    runner, scheduler = engine.runner, engine.scheduler
    if runner.device.type == "cuda":
        free, total = torch.cuda.mem_get_info(runner.device)
        used, patience = total - free - scheduler.pool.free * runner.page_bytes, GPU_PATIENCE
    else:
        used, patience = psutil.Process().memory_info().rss, CPU_PATIENCE
        total = psutil.virtual_memory().total
    return Pulse(Memory(used, total, scheduler.pool.held, scheduler.preemptions), patience)
