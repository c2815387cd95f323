"""`python -m benchmarks.step_profile FOLDER DEVICE USERS...`: a decode step's time, by kernel."""

import json
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile

from colab_llm.generation import Sampling
from tests.local_engine import job, start

CONTEXT, STEPS, LINES = 512, 16, 28


@torch.inference_mode()
def main(folder, device, counts):
    on_gpu, began = device == "cuda", time.perf_counter()
    options = {"device": device, "dtype": "auto", "speculate": False, "cache_tokens": 1 << 15}
    engine, ready = start(folder, "graphs" if on_gpu else None, **options)
    print(f"Loaded in {time.perf_counter() - began:.0f} s, at level {ready.level}")
    for users in counts:
        for user in range(users):
            prompt = torch.randint(ready.vocabulary, (CONTEXT,)).tolist()
            engine.receive([job(user, prompt, 3 * STEPS + 2 * users, Sampling(seed=user))])
        while len(engine.step()) < users:
            pass
        began = time.perf_counter()
        for _ in range(STEPS):
            engine.step()
        micros = (time.perf_counter() - began) / STEPS * 1e6
        with profile(activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU]) as run:
            for _ in range(STEPS):
                engine.step()
        print(f"{users} users: {micros:,.0f} µs a step")
        report(run, "kernel" if on_gpu else "cpu_op")
        while not engine.idle:
            engine.step()


def report(run, category):
    """The grid tells one matrix from another."""
    with tempfile.TemporaryDirectory() as scratch:
        run.export_chrome_trace(str(path := Path(scratch) / "trace.json"))
        events = json.loads(path.read_text())["traceEvents"]
    times = defaultdict(list)
    for event in (event for event in events if event.get("cat") == category):
        times[f"{event['name'][:60]} {event['args'].get('grid', '')}"].append(event["dur"])
    times["all"] = [micros for each in times.values() for micros in each]
    print("  µs a step  launches  µs each")
    for name, each in sorted(times.items(), key=lambda item: -sum(item[1]))[:LINES]:
        mean = sum(each) / max(1, len(each))
        print(
            f"  {sum(each) / STEPS:9.0f} {len(each) / STEPS:9.1f} {mean:8.1f}  {name}", flush=True
        )


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], [*map(int, sys.argv[3:])])
