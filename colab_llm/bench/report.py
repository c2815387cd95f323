"""The figures of a run, as a table, JSON and a plot."""

import io
import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path

from colab_llm.bench.load import Speed


@dataclass(frozen=True)
class ResultRow:
    users: int
    prompt: int  # the tokens aimed at
    speed: Speed | None = None
    peak_ram_bytes: int | None = None
    peak_gpu_bytes: int | None = None
    bandwidth_share: float | None = None
    error: str | None = None

    def line(self) -> str:
        if not (speed := self.speed):
            return f"{_line(self.users, self.prompt)}  {self.error}"
        return _line(
            self.users,
            speed.prompt_tokens or self.prompt,
            f"{speed.output_tokens:.0f}",
            f"{speed.first_token_seconds:.3f}",
            f"{speed.total_tokens_per_second:.1f}",
            _cell(speed.decode_tokens_per_second, ".1f"),
            f"{speed.longest_gap_seconds:.3f}",
            _cell(self.peak_ram_bytes, ".1f", 1e9),
            _cell(self.peak_gpu_bytes, ".1f", 1e9),
            _cell(self.bandwidth_share, ".0%"),
        )


_COLUMNS = (
    *(("", "Users"), ("Prompt", "tokens"), ("Output", "tokens"), ("First", "token, s")),
    *(("Total", "tokens/s"), ("Decode", "tokens/s"), ("Longest", "gap, s")),
    *(("Peak", "RAM, GB"), ("Peak", "GPU, GB"), ("Share of", "bandwidth")),
)


def _line(*cells: object) -> str:
    widths = (max(map(len, column)) for column in _COLUMNS)
    return "  ".join(f"{cell:>{width}}" for cell, width in zip(cells, widths, strict=False))


def _cell(value: float | None, form: str, unit: float = 1) -> str:
    return "-" if value is None else format(value / unit, form)


HEADING = "\n".join(_line(*titles) for titles in zip(*_COLUMNS, strict=True))
_PANELS: dict[str, Callable[[Speed], float]] = {
    "Total tokens/s, prompts included": lambda speed: speed.total_tokens_per_second,
    "First token, s": lambda speed: speed.first_token_seconds,
    "Longest gap, s": lambda speed: speed.longest_gap_seconds,
}


@dataclass(repr=False)
class Report:
    model: str
    url: str
    device: str | None
    bandwidth_bytes_per_second: float | None
    rows: list[ResultRow] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    interrupted: bool = False

    @property
    def title(self) -> str:
        if rate := self.bandwidth_bytes_per_second:
            return f"{self.model} on the {self.device}, whose memory reads {rate / 1e9:.0f} GB/s"
        return f"{self.model} at {self.url}"

    def __repr__(self) -> str:
        return "\n".join([self.title, HEADING, *(row.line() for row in self.rows), *self.notes])

    def _repr_png_(self) -> bytes:
        """The plot, which a notebook shows for a cell that ends in a report."""
        from matplotlib.figure import Figure  # not pyplot, which would change a notebook's state

        figure = Figure((12, 4), layout="constrained")
        figure.suptitle(self.title, parse_math=False)
        users = sorted({row.users for row in self.rows})
        prompts = sorted({row.prompt for row in self.rows if row.speed})
        for axes, (title, read) in zip(figure.subplots(1, 3), _PANELS.items(), strict=True):
            for index, prompt in enumerate(prompts):
                width = 0.84 / len(prompts)
                found = {
                    r.users: read(r.speed) for r in self.rows if r.speed and r.prompt == prompt
                }
                places = [users.index(n) - 0.42 + (index + 0.5) * width for n in found]
                bars = axes.bar(places, list(found.values()), width, label=f"{prompt:,} tokens")
                axes.bar_label(bars, fmt=lambda y: f"{y:.0f}" if y >= 10 else f"{y:.2g}", size=8)
            axes.set(title=title, xlabel="Users", xticks=range(len(users)), xticklabels=users)
            axes.spines[["top", "right"]].set_visible(False)
        if prompts:
            handles = axes.get_legend_handles_labels()[0]
            figure.legend(handles=handles, title="Prompt", loc="outside right center")
        figure.savefig(image := io.BytesIO(), format="png", dpi=110)
        return image.getvalue()

    def save(self, figures: Path, plot: Path) -> None:
        figures.write_text(json.dumps(asdict(self), indent=2) + "\n")
        plot.write_bytes(self._repr_png_())
