"""20,000 mixed requests from 32 clients, a fifth cancelled, on a cache that forces preemption."""

import sys
import time

import psutil

from colab_llm import serve
from tests.conftest import CHECKPOINTS
from tests.traffic import Traffic

ROUNDS = 10


def main(requests):
    options = {"dtype": "float32", "cache_tokens": 1024, "teammates": "a,b,c,d"}
    with serve(CHECKPOINTS / "gptq-4bit-g128-sym", port=0, quiet=True, **options) as server:
        traffic = Traffic(server.url, [invite.key for invite in server.invites()], kinds=200)
        print("| Outcomes | Preemptions | Blocks held | Engine, MB | Server and clients, MB |")
        for _ in range(ROUNDS):
            traffic.run(clients=32, requests=requests // ROUNDS)
            time.sleep(2.5)  # for the engine's next report
            memory, own = server.activity().memory, psutil.Process().memory_info().rss
            print(
                f"| {dict(traffic.outcomes)} | {memory.preemptions} | {memory.held_pages} "
                f"| {memory.used >> 20} | {own >> 20} |",
                flush=True,
            )
    return traffic.outcomes.keys() != {"right", "cancelled"} or memory.held_pages > 0


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if sys.argv[1:] else 20_000))
