"""The benchmark on our own server, on a stricter one, and its arithmetic."""

import json
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.image import imread

from colab_llm.bench import bench
from colab_llm.bench.bandwidth import Traffic
from colab_llm.bench.client import Measurement, Recording, ReplyError
from colab_llm.bench.load import Speed
from colab_llm.bench.options import BenchOptions
from colab_llm.bench.report import ResultRow
from colab_llm.bench.schedule import expected_seconds
from colab_llm.errors import ColabLLMError


def events(*chunks):
    return "".join(f"data: {json.dumps(chunk, ensure_ascii=False)}\r\n\r\n" for chunk in chunks)


def piece(text, finish=None):
    return {"choices": [{"delta": {"content": text}, "finish_reason": finish}]}


class Strict(BaseHTTPRequestHandler):
    """Like OpenAI's, it refuses fields that it does not know. A word is two tokens to it."""

    def log_message(self, *_):
        pass

    def reply(self, status, text):
        if (key := self.headers["Authorization"]) != "Bearer sk-SECRET":
            status, text = 401, f"Incorrect key: {key}"
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())

    def do_GET(self):
        self.reply(200, json.dumps({"data": [{"id": "$theirs$\x1b[2J"}]}))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        words = body["messages"][0]["content"].split()
        if "ignore_eos" in body or len(words) > 1000:
            return self.reply(400, json.dumps({"error": {"message": "Too much for sk-SECRET"}}))
        self.server.starts.append(tuple(words[:8]))
        usage = {"prompt_tokens": 10 + 2 * len(words), "completion_tokens": 3}
        return self.reply(200, events(piece("a"), piece("b c", "stop"), {"usage": usage}))


@pytest.fixture
def strict(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), Strict) as server:
        server.starts, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_another_server_is_measured_by_its_own_counts(strict, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("COLAB_LLM_BENCH_KEY", "sk-SECRET")
    measured, refused = bench(strict.url, users=3, prompts="512, 4000").rows
    assert (measured.speed.prompt_tokens, measured.speed.output_tokens) == (512, 3)
    assert refused.error == "HTTP 400: Too much for ..."
    assert len(set(strict.starts)) == len(strict.starts) == 2 + 3
    shown = capsys.readouterr().out + (tmp_path / "bench.json").read_text()
    assert "Some answers ended before 128 tokens" in shown
    assert "SECRET" not in shown and "\x1b" not in shown


def test_rows_that_would_not_end_in_time_are_left_out_and_named(strict, monkeypatch):
    monkeypatch.setenv("COLAB_LLM_BENCH_KEY", "sk-SECRET")
    report = bench(strict.url, users="1, 8", prompts=32, seconds=0.001)
    assert [row.users for row in report.rows] == [1] and "8 x 32" in "".join(report.notes)
    assert BenchOptions.parse().time_limit == 120 and BenchOptions.parse(users=8).time_limit > 1e9


def test_a_rows_time_is_expected_from_those_before():
    # A prompt token takes 1 ms, and a step 20 ms.
    row = ResultRow(1, 500, Speed(500, 100, 0.5, 40, 50, 0))
    assert expected_seconds(1, 4000, 100, [row]) == pytest.approx(4 + 2)
    assert 32 + 2 < expected_seconds(8, 4000, 100, [row]) < 32 + 8 * 2


def test_a_wrong_key_is_explained_and_not_shown(strict, monkeypatch):
    monkeypatch.setenv("COLAB_LLM_BENCH_KEY", "sk-SECRET-but-wrong")
    with pytest.raises(ColabLLMError, match=r"^HTTP 401\. Put the server's key in \w+\.$"):
        bench(strict.url)


def test_the_owners_key_goes_to_this_machine_alone(strict, monkeypatch):
    monkeypatch.setenv("COLAB_LLM_API_KEY", "sk-SECRET")
    monkeypatch.setattr("colab_llm.bench.run.is_local", lambda _: False)
    with pytest.raises(ColabLLMError, match="HTTP 401"):
        bench(strict.url)


@pytest.mark.once
def test_a_model_gives_a_table_json_and_a_plot(tiny, tmp_path, capsys):
    report = bench(tiny, device="cpu", users=2, prompts=200, tokens=64, output=tmp_path / "t.json")
    [row] = json.loads((tmp_path / "t.json").read_text())["rows"]
    assert row["speed"]["prompt_tokens"] == pytest.approx(200, rel=0.25)
    assert row["speed"]["output_tokens"] == 64 and row["peak_ram_bytes"] > 1e8
    assert report.device == "CPU" and 1e8 < report.bandwidth_bytes_per_second < 1e13
    assert report.rows[0].line() in capsys.readouterr().out
    assert imread(tmp_path / "t.png").shape[:2] == (440, 1320)


def test_figures_follow_from_the_times():
    steady = Measurement(0, [1, 2, 3, 4, 5], tokens=5, prompt_tokens=9, text="")
    in_pairs = replace(steady, arrivals=[2, 3, 4, 7.5], tokens=8)
    # From second 2 to 5 both are answered: three tokens of one, and two pairs of the other.
    assert Speed.of([steady, in_pairs]) == Speed(9, 6.5, 1.5, 13 / 7.5, 7 / 3, 3.5)
    queued = replace(steady, arrivals=[6, 7])
    assert Speed.of([steady, queued]).decode_tokens_per_second is None


def test_users_share_a_steps_weights_and_not_its_cache():
    t4 = Traffic("T4", bytes_per_second=280e9, weights=int(4e9), cache={500: int(1e8)})
    assert t4.share(users=8, context=500, tokens_per_second=280) == pytest.approx(0.6)


@given(st.sets(st.integers(1, 300)))
def test_a_stream_reads_the_same_however_it_is_cut(cuts):
    chunks = events(piece(""), piece("né"), piece("ü", "length"))
    data = f": ping\n\n{chunks}data: [DONE]\n\n".encode()
    edges = [0, *sorted(cuts), 999]
    pieces = [(end, data[start:end]) for start, end in pairwise(edges)]
    answer = Recording(0, pieces).answer()
    assert (answer.text, answer.tokens) == ("néü", 2)
    assert answer.arrivals[0] == min(
        e for e in edges if e > data.index(b"\n", data.index(b"n\xc3"))
    )


@pytest.mark.parametrize(
    "text",
    [events(piece("a")), events(piece("a", "stop"), {"error": "x"}), "data: [1]\n", "<html>"],
)
def test_a_broken_stream_is_no_measurement(text):
    with pytest.raises(ReplyError):
        Recording(0, [(1, text.encode())]).answer()


@pytest.mark.parametrize(
    "pasted", ["localhost:9", " http://localhost:9/v1/ ", "HTTP://localhost:9/v1/chat/completions"]
)
def test_a_url_as_people_paste_it(pasted):
    assert BenchOptions.parse(url=pasted).url == "http://localhost:9/v1"
