"""`python -m benchmarks.gpu COMMAND`: the targets on a GPU."""

import contextlib
import importlib.util
import json
import os
import statistics
import subprocess
import sys
import tempfile
import traceback
from functools import partial
from pathlib import Path

import torch

from benchmarks import random_model, real_shapes, targets
from benchmarks.servers import colab_llm, running
from benchmarks.targets import figure, ratio
from colab_llm.bench.memory import watching
from colab_llm.bench.prompts import prompt_of

CHECKS = [
    *("-m", ""),  # the slow ones too
    "tests/kernels",
    "tests/simulated_t4",
    "tests/engine/test_graphs.py",
    "tests/engine/test_families_from_graphs.py",
    "tests/model/test_mxfp4.py",
    "tests/test_on_a_gpu.py",
    "tests/model/test_formats_on_a_gpu.py",
]
MODELS = {"mistral": (random_model.MISTRAL_7B, "gptq"), "qwen3": (random_model.QWEN3_8B, "awq")}


class Commands:
    """Through HTTP, beside ExLlamaV2 (pip install exllamav2==0.3.2).

    Args:
        model: mistral (a 7B in GPTQ) or qwen3 (an 8B in AWQ), with random weights. `family` and
            `profile` also take qwen3.5 (the 9B), gpt-oss (the 20b) and gemma4 (the 26B-A4B).
        rehearse: try the commands on the CPU, with a small model and no peer.
    """

    def __init__(self, model="mistral", rehearse=False):
        targets.judging = not rehearse
        self._model, self._rehearse = model, rehearse
        self._folders, self._cleanup = {}, contextlib.ExitStack()

    def all(self):
        """The kernels' own checks, then every target."""
        if not self._rehearse:
            figure(
                "Failed checks",
                subprocess.call([sys.executable, "-m", "pytest", *CHECKS]),
                at_most=0,
            )
        for command in (self.decode, self.context, self.prefill, self.exl, self.launch, self.ram):
            _going_on(command.__name__, command)
        self._cleanup.close()
        self.families()

    def families(self, profile=False):
        """`family` for each of the three shapes, with one of them on the disk at a time."""
        for model in real_shapes.MODELS:
            commands = Commands(model, self._rehearse)
            with commands._cleanup:
                _going_on(model, partial(commands.family, profile))

    def family(self, profile=False):
        """One user against llama.cpp's published speed, then 8 and 32, and a chat's second turn."""
        model, on_h100 = self._model, not self._rehearse and "H100" in self._gpu()
        if model not in real_shapes.MODELS:
            sys.exit(f"Add --model with one of {', '.join(real_shapes.MODELS)}.")
        with self._serving() as server:
            figure(f"{model}: launch to ready", server.wait(), "s")
            load = server.load()
            for users in (1, 8, 32):
                speed = load.measure(users, 512, 128, rounds=3).decode_tokens_per_second
                goal = 1.5 * real_shapes.MODELS[model].llama_cpp if on_h100 and users == 1 else None
                figure(f"{model}: decode, {users} users", speed, "tokens/s", goal)
            first, second = map(statistics.median, zip(*map(_two_turns, [load] * 3), strict=True))
        figure(f"{model}: prefill", 4000 / first, "tokens/s")
        goal = 10 if model == "qwen3.5" else None
        figure(f"{model}: a second turn starts sooner by", first / second, "times", goal)
        if profile:
            self.profile()

    def profile(self):
        """A decode step's time by kernel, for 1 and 8 users at 512 tokens of context."""
        command = [sys.executable, "-m", "benchmarks.step_profile", self._folder()]
        subprocess.check_call([*command, "cpu" if self._rehearse else "cuda", "1", "8"])

    def decode(self):
        """1, 8 and 32 users at 512 tokens of context, with no speculation."""
        goals = {1: (2.5, 500), 8: (3, 3500), 32: (4, 8000)}  # times the peer's; tokens/s on H100
        work = [(users, 512) for users in goals]
        on_h100 = not self._rehearse and "H100" in self._gpu()
        for users, ours, peer in zip(goals, self._decoding(work), self._peer(work), strict=True):
            figure(f"Decode, {users} users", ours, "tokens/s", goals[users][1] if on_h100 else None)
            figure("  ExLlamaV2", peer, "tokens/s")
            figure("  ratio", ratio(ours, peer), at_least=goals[users][0])

    def context(self):
        """One user at 4,000 tokens of context, against 512."""
        short, long = self._decoding([(1, 512), (1, 4000)])
        figure("Decode at 4,000 tokens", long, "tokens/s")
        figure("  share of the speed at 512", ratio(long, short), at_least=0.85)

    def prefill(self):
        """A prompt of 2,000 tokens, to its first token."""
        with self._serving() as server:
            ours = 2000 / server.load().measure(1, 2000, 1, rounds=5).first_token_seconds
        [peer] = self._peer([(0, 2000)])
        figure("Prefill", ours, "tokens/s")
        figure("  ExLlamaV2", peer, "tokens/s")
        figure("  ratio", ratio(ours, peer), at_least=1)

    def exl(self):
        """EXL2 at 4 bits beside ExLlamaV2 on the same weights, and EXL3 beside our GPTQ."""
        work = [(1, 512)]
        [exl2], [exl3], [gptq] = (self._decoding(work, m) for m in ("exl2", "exl3", "gptq"))
        figure("Decode, EXL2", exl2, "tokens/s")
        figure("  ratio to ExLlamaV2", ratio(exl2, *self._peer(work, "exl2")), at_least=1.5)
        figure("Decode, EXL3", exl3, "tokens/s")
        figure("  ratio to our GPTQ", ratio(exl3, gptq), at_least=0.5)

    def launch(self):
        """To the first token, on two cores with an empty Triton cache. Then any late compile."""
        cores = ",".join(map(str, sorted(os.sched_getaffinity(0))[:2]))
        with (
            tempfile.TemporaryDirectory() as cache,
            self._serving(before=["taskset", "-c", cores], TRITON_CACHE_DIR=cache) as server,
        ):
            endpoint, compiled = server.endpoint(), len(list(Path(cache).iterdir()))
            first = endpoint.chat(prompt_of(32), 1).answer().arrivals[0] - server.launched
            load = server.load()
            for users, prompt in ((1, 32), (3, 100), (8, 512), (32, 32), (1, 4000)):
                load.measure(users, prompt, 16)
            late = len(list(Path(cache).iterdir())) - compiled
        figure("Launch to first token", first, "s", at_most=30)
        figure("Kernels compiled while serving", late, at_most=0)

    def ram(self):
        """Resident in the server's processes together while loading, mapped files included."""
        with self._serving() as server, watching(server.process.pid) as peak:
            server.wait()
        figure("Peak RAM while loading", peak.ram / 1e9, "GB", at_most=4)

    def _gpu(self):
        if not torch.cuda.is_available():
            sys.exit("There is no GPU here. --rehearse tries the commands on the CPU.")
        return torch.cuda.get_device_name()

    def _folder(self, method=None):
        """Written once for all measurements. It goes with `_cleanup`, or at the exit."""
        if real := real_shapes.MODELS.get(self._model):
            written = real_shapes.written(real.small() if self._rehearse else real)
        else:
            shape, usual = MODELS[self._model]
            method, shape = method or usual, random_model.small(shape) if self._rehearse else shape
            written = random_model.written(shape, method)
        if method not in self._folders:
            self._folders[method] = self._cleanup.enter_context(written)
        return self._folders[method]

    @contextlib.contextmanager
    def _serving(self, method=None, before=(), **variables):
        print(f"On the {'CPU' if self._rehearse else self._gpu()}", flush=True)
        options = ["--device", "cpu"] if self._rehearse else ["--kernels", "graphs"]
        with running([*before, *colab_llm(self._folder(method), *options)], **variables) as server:
            yield server

    def _decoding(self, work, method=None):
        with self._serving(method) as server:
            load = server.load()
            return [load.measure(*each, 128, rounds=3).decode_tokens_per_second for each in work]

    def _peer(self, work, method="gptq"):
        """It reads no AWQ, so for that model it gets GPTQ weights of the same shape."""
        if self._rehearse or not importlib.util.find_spec("exllamav2"):
            return [None] * len(work)
        arguments = self._folder(method), json.dumps(work)
        command = [sys.executable, "-m", "benchmarks.exllama", *arguments]
        return json.loads(subprocess.check_output(command, text=True).splitlines()[-1])


def _two_turns(load):
    """The waits for the first token of a 4,000-token chat, and for that of its next turn."""
    first = load.prompter(4000)
    second = [*first, {"role": "assistant", "content": "a"}, *prompt_of(16)]
    return [load.endpoint.chat(messages, 8).answer().wait for messages in (first, second)]


def _going_on(name, part):
    """A part that fails counts as a miss, and the others still run."""
    try:
        part()
    except (Exception, SystemExit):
        traceback.print_exc()
        figure(f"Failures of {name}", 1, at_most=0)


if __name__ == "__main__":
    targets.main(Commands)
