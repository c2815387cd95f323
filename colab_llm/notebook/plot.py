"""The last two minutes of a server's activity, as three small charts."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from colab_llm.notebook.markup import render
from colab_llm.team.ledger import Activity

_SAMPLES = 120
_GB = 2**30


class _Chart(NamedTuple):
    title: str
    figure: str
    detail: str
    points: str


class Plot:
    def __init__(self) -> None:
        # Full from the start, so that an idle server's plot never changes and is not sent again.
        self._past = deque([Activity(0, 0, 0, None)] * _SAMPLES, _SAMPLES)

    def add(self, now: Activity, device: str) -> str:
        """Takes this second's sample, and returns the HTML."""
        self._past.append(now)
        speeds = [each.tokens_per_second for each in self._past]
        queues = [each.waiting for each in self._past]
        charts = [
            _Chart(
                "Tokens a second",
                f"{now.tokens_per_second:,.0f}",
                f"peak {max(speeds):,.0f}",
                _points(speeds, max(*speeds, 1)),
            ),
            _Chart(
                "Queue",
                str(now.waiting),
                f"waiting, {now.running} running",
                _points(queues, max(*queues, 4)),
            ),
        ]
        if memory := now.memory:
            used = [each.memory.used if each.memory else 0 for each in self._past]
            title = "Memory" if device == "CPU" else "GPU memory"
            figure, detail = f"{memory.used / _GB:.1f}", f"of {memory.total / _GB:.1f} GB"
            charts.append(_Chart(title, figure, detail, _points(used, max(memory.total, 1))))
        return render("plot", charts=charts, width=_SAMPLES - 1)


def _points(values: Sequence[float], top: float) -> str:
    return " ".join(f"{x},{98 - 92 * value / top:.0f}" for x, value in enumerate(values))
