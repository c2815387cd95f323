"""`python -m benchmarks.interfaces`: each other interface beside chat, on the same work."""

import json
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
from transformers import AutoModel, AutoTokenizer
from websockets.sync.client import connect

from benchmarks import targets
from benchmarks.servers import SMOL, colab_llm, running
from benchmarks.targets import figure
from colab_llm.bench.prompts import prompt_of

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
USERS, TOKENS = 8, 64
# Spelt out, since the dialects' defaults differ.
SAMPLING = {"temperature": 1, "top_p": 1, "top_k": 0, "typical": 1, "repetition_penalty": 1}
WORK = SAMPLING | {"max_tokens": TOKENS, "stream": True, "ignore_eos": True}


def compare(rounds, runs):
    """The first of `runs` is the yardstick. They take turns, so that drift is shared."""
    seconds = {name: [] for name in runs}
    for _ in range(rounds + 1):  # the first warms up
        for name, run in runs.items():
            start = time.perf_counter()
            run()
            seconds[name].append(time.perf_counter() - start)
    (first, yardstick), *others = ((n, statistics.median(s[1:])) for n, s in seconds.items())
    figure(first, yardstick, "s")
    for name, taken in others:
        figure(f"  {name}, its share of that speed", yardstick / taken, at_least=0.9)


def _by_all(ask, words):
    with ThreadPoolExecutor(USERS) as pool:
        list(pool.map(ask, [prompt_of(words) for _ in range(USERS)]))


def _generating(root, text):
    def post(path, field, **more):
        return lambda chat: root.record(path, {"model": SMOL, field: chat, **WORK, **more})

    def websocket(chat):
        with connect(f"{root.url.replace('http', 'ws')}/ws/completion_stream") as socket:
            socket.send(json.dumps({"text": text(chat), "api_key": root.key, **WORK}))
            list(socket)

    # Neither can end within the answer's tokens.
    strings = {"type": "array", "items": {"type": "string"}, "minItems": TOKENS}
    schema = {"type": "json_schema", "json_schema": {"name": "story", "schema": strings}}
    chat = partial(post, "/v1/chat/completions", "messages")
    asks = {
        f"Chat, {USERS} answers of {TOKENS} tokens": chat(),
        "WebSocket": websocket,
        "Anthropic": post("/v1/messages", "messages"),
        "Responses": post("/v1/responses", "input", max_output_tokens=TOKENS),
        "JSON schema": chat(response_format=schema),
        "Regex": chat(guided_regex="[A-Za-z ,.]+#{200}"),
    }
    return {name: partial(_by_all, ask, 24) for name, ask in asks.items()}


def _scoring(root, text):
    """Chat cannot score a prompt, so the yardstick is OpenAI's way to."""

    def score(path, fields, chat):
        root.record(path, {"model": SMOL, "prompt": text(chat), **fields})

    ways = {
        "/v1/completions": {"max_tokens": 0, "echo": True, "logprobs": 1},
        "/process": {"max_new_tokens": 0, "echo_prompt": True},
    }
    names = (f"Completions with echo, {USERS} prompts scored", "HELM")
    runs = (partial(_by_all, partial(score, *way), 200) for way in ways.items())
    return dict(zip(names, runs, strict=True))


def bare_embedding(texts):
    tokenizer, model = AutoTokenizer.from_pretrained(EMBEDDER), AutoModel.from_pretrained(EMBEDDER)

    @torch.inference_mode()
    def bare():
        model(**tokenizer(texts, padding=True, return_tensors="pt")).last_hidden_state.mean(1)

    return bare


def _embedding(root):
    """Chat has no such work, so the yardstick is the bare model."""
    texts = [prompt_of(100)[0]["content"] for _ in range(64)]
    served = partial(root.record, "/v1/embeddings", {"input": texts, "encoding_format": "base64"})
    return {
        f"transformers in this process, {len(texts)} texts embedded": bare_embedding(texts),
        "Embeddings": served,
    }


def interfaces(rounds=5):
    template = AutoTokenizer.from_pretrained(SMOL).apply_chat_template
    text = partial(template, tokenize=False, add_generation_prompt=True)
    with running(colab_llm(SMOL, "--quantize", "4bit", "--embedding-model", EMBEDDER)) as server:
        server.wait()
        compare(rounds, _generating(server.root, text))
        compare(rounds, _scoring(server.root, text))
        compare(rounds, _embedding(server.root))


if __name__ == "__main__":
    targets.main(interfaces)
