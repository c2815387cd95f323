"""The Prometheus metrics. Each server has a registry of its own: a notebook starts many."""

from dataclasses import dataclass

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from colab_llm.memory import Memory
from colab_llm.team.record import RequestRecord

_SECONDS = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)


class Metrics:
    def __init__(self) -> None:
        registry = self._registry = CollectorRegistry()

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(name, meaning, ("key", *labels), "colab_llm", registry=registry)

        def histogram(name: str, meaning: str) -> Histogram:
            return Histogram(name, meaning, (), "colab_llm", registry=registry, buckets=_SECONDS)

        self._requests = counter("requests", "Requests that ended.", "route", "status", "ending")
        self._prompt = counter("prompt_tokens", "Tokens read.")
        self._cached = counter("cached_tokens", "Of those read, the ones in the prefix cache.")
        self._completion = counter("completion_tokens", "Tokens written.")
        self._first = histogram("first_token_seconds", "From a request to its first token.")
        self._whole = histogram("request_seconds", "From a request to the model to its end.")

    def count(self, record: RequestRecord) -> None:
        name = record.member.name if record.member else ""
        self._requests.labels(name, record.route, record.status, record.ending).inc()
        if record.choices:
            self._prompt.labels(name).inc(record.prompt_tokens)
            self._cached.labels(name).inc(record.cached_tokens)
            self._completion.labels(name).inc(record.completion_tokens)
        if record.first_token is not None:
            self._first.observe(record.first_token)
            self._whole.observe(record.seconds)

    def render(self, ready: bool, running: int, waiting: int, memory: Memory | None) -> bytes:
        now = [
            _gauge("ready", "1 while the model answers.", ready),
            _gauge("running_requests", "Requests past their first token.", running),
            _gauge("waiting_requests", "Requests before their first token.", waiting),
        ]
        if memory:
            now += [
                _gauge("memory_used_bytes", "In use on the model's device.", memory.used),
                _gauge("memory_total_bytes", "All of the model's device.", memory.total),
                _gauge("held_pages", "KV cache blocks that requests hold.", memory.held_pages),
                CounterMetricFamily(
                    "colab_llm_preemptions",
                    "Times that a request was preempted.",
                    memory.preemptions,
                ),
            ]
        return generate_latest(self._registry) + generate_latest(_Readings(now))


@dataclass(frozen=True)
class _Readings:
    metrics: list[Metric]

    def collect(self) -> list[Metric]:
        return self.metrics


def _gauge(name: str, meaning: str, value: float) -> Metric:
    return GaugeMetricFamily(f"colab_llm_{name}", meaning, value)
