"""`python -m benchmarks.cpu COMMAND`: the targets on two cores."""

import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

from benchmarks import random_model, targets
from benchmarks.servers import SMOL, colab_llm, running
from benchmarks.targets import figure, ratio
from colab_llm.bench.bandwidth import traffic
from colab_llm.bench.prompts import WORDS, prompt_of
from colab_llm.settings import Settings

CHUNK = 256  # prompt tokens in a step on a CPU
# Users, and the tokens of each one's prompt and answer.
CELLS = {
    "1 user": (1, 64, 64),
    "8 users": (8, 64, 64),
    "1 user, 600 words of prompt": (1, 630, 64),
}


def _smol(*options):
    return running(colab_llm(SMOL, "--device", "cpu", *options))


def throughput(llama_server, gguf, model=SMOL, quantize="4bit", rounds=5, at_least=2):
    """Total tokens/s through HTTP, beside llama-server. They take turns, and each cell is a median.

    Args:
        llama_server: the program, built for this CPU.
        gguf: the same model, all in Q4_0 for `--quantize 4bit`, or in 16 bits for `none`.
        at_least: the target for each ratio.
    """
    decode = side_by_side(llama_server, gguf, model, quantize, CELLS, rounds, at_least)
    settings = Settings.parse(repo_id=str(model), device="cpu", quantize=quantize)
    read = traffic(settings, [96], None)
    figure("Memory reads at", read.bytes_per_second / 1e9, "GB/s")
    figure("  one user decodes", decode, "tokens/s")
    figure("  which is a share of that", read.share(1, 96, decode))


def side_by_side(llama_server, gguf, model, quantize, cells, rounds, at_least):
    """Prints the cells, and returns our speed of decoding for one user."""
    ours = colab_llm(model, "--device", "cpu", "--quantize", quantize)
    peer = [llama_server, "-m", gguf, "--parallel", "8", "-c", "8192", "-t", "2"]
    with running(ours) as first, running(peer) as second:
        loads = first.load(), second.load()
        for name, cell in cells.items():
            turns = [[load.measure(*cell) for load in loads] for _ in range(rounds)]
            totals = [
                statistics.median(speed.total_tokens_per_second for speed in own)
                for own in zip(*turns, strict=True)
            ]
            figure(name, totals[0], "tokens/s")
            figure("  llama-server", totals[1], "tokens/s")
            figure("  ratio", ratio(*totals), at_least=at_least)
            if name == "1 user":
                decode = statistics.median(turn[0].decode_tokens_per_second for turn in turns)
    return decode


def busy(rounds=5):
    """One user's speed while another program keeps a core busy, as a share of the idle speed."""
    for level in ("numba", "torch"):
        options = ["--quantize", "4bit"] if level == "numba" else ["--dtype", "float32"]
        with _smol("--kernels", level, *options) as server:
            load = server.load()
            idle = load.measure(1, 64, 64, rounds).total_tokens_per_second
            with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as other:
                try:
                    beside = load.measure(1, 64, 64, rounds).total_tokens_per_second
                finally:
                    other.kill()
        figure(f"--kernels {level}, idle", idle, "tokens/s")
        figure("  with one core busy", beside, "tokens/s")
        figure("  share", beside / idle, at_least=0.4)


def launch(rounds=5):
    """From launch to the first token, with the model on disk and the kernels compiled before."""
    for quantize in ("none", "4bit"):
        seconds = []
        for _ in range(rounds):
            with _smol("--quantize", quantize) as server:
                answer = server.endpoint().chat(prompt_of(8), 1).answer()
                seconds.append(answer.arrivals[0] - server.launched)
        figure(f"--quantize {quantize}", statistics.median(seconds), "s", at_most=3.7)


def stack(rounds=5):
    """32 streams through HTTP, engine and sampler, over a model of one layer 32 wide."""
    with (
        random_model.written(random_model.INSTANT, "plain") as folder,
        running(colab_llm(folder, "--device", "cpu")) as server,
    ):
        load, before = server.load(), time.process_time()
        speed = load.measure(32, 32, 512, rounds)
    figure("The whole stack", speed.total_tokens_per_second, "tokens/s", at_least=8000)
    figure(
        "The client's own CPU time",
        (time.process_time() - before) / rounds / 32 / 512e-6,
        "us a token",
    )


def second_turn(model=SMOL, tokens=2000, quantize="none", rounds=3):
    """The first token of a long chat's second turn, against its first."""
    waits = []
    with running(colab_llm(model, "--device", "cpu", "--quantize", quantize)) as server:
        load = server.load()
        for _ in range(rounds):
            chat = load.prompter(tokens)
            first = load.endpoint.chat(chat, 32).answer()
            chat += [
                {"role": "assistant", "content": first.text},
                {"role": "user", "content": "Go on."},
            ]
            waits.append((first.wait, load.endpoint.chat(chat, 2).answer().wait))
    first, second = map(statistics.median, zip(*waits, strict=True))
    figure("First token, first turn", first, "s")
    figure("First token, second turn", second, "s")
    figure("Times sooner", first / second, at_least=10)


def arrival():
    """The longest gap in four answers while a 4,000-token prompt is read, beside a chunk's time."""
    with _smol() as server, ThreadPoolExecutor(1) as pool:
        load = server.load()
        # With the rest of a prompt in the prefix cache, its last and slowest chunk is timed alone.
        [start] = load.prompter(4000 - CHUNK)
        more = " ".join(WORDS[0] for _ in range(CHUNK - 16))  # the last block is read again
        load.endpoint.chat([start], 1)
        whole = start | {"content": f"{start['content']} {more}"}
        chunk = load.endpoint.chat([whole], 1).answer().wait
        others = pool.submit(load.ask, 4, 32, 256)
        time.sleep(1)
        [long], others = load.ask(1, 4000, 1), others.result()
    during = [
        later - sooner
        for answer in others
        for sooner, later in pairwise(answer.arrivals)
        if later > long.start and sooner < long.arrivals[0]
    ]
    figure("The prompt's last chunk, alone", chunk, "s")
    figure("Others' longest gap", max(during, default=None), "s")
    figure("  in chunks", ratio(max(during, default=None), chunk), at_most=1.5)


def health(rounds=5):
    """From launch until /health answers, which it does with 503 while the model loads."""
    seconds = []
    for _ in range(rounds):
        with _smol() as server:
            seconds.append(server.wait(until=(200, 503)))
    figure("Launch to /health", statistics.median(seconds), "s", at_most=2)


if __name__ == "__main__":
    commands = throughput, busy, launch, stack, second_turn, arrival, health
    targets.main({command.__name__: command for command in commands})
