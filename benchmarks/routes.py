"""`python -m benchmarks.routes`: Ollama's routes, reranking and images, each beside the bare
library that does its work."""

import base64
import io
import itertools
from functools import partial

import PIL.Image
import torch
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    AutoProcessor,
    AutoTokenizer,
)

from benchmarks import targets
from benchmarks.interfaces import EMBEDDER, bare_embedding, compare
from benchmarks.servers import SMOL, colab_llm, running
from colab_llm.bench.prompts import prompt_of

RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
TOKENS, TEXTS = 64, 64
DEVICE, DTYPE = ("cuda", torch.float16) if torch.cuda.is_available() else ("cpu", torch.float32)


def _generate(model, inputs):
    model.generate(**inputs, min_new_tokens=TOKENS, max_new_tokens=TOKENS, do_sample=False)


def _text(root):
    """Each run has a prompt of its own, so that no prefix is cached."""
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    model = AutoModelForCausalLM.from_pretrained(SMOL, dtype=DTYPE).to(DEVICE)
    options = {"temperature": 0, "num_predict": TOKENS, "ignore_eos": True}

    def bare():
        inputs = tokenizer.apply_chat_template(prompt_of(24), return_tensors="pt")
        _generate(model, inputs.to(DEVICE))

    def post(path, **fields):
        root.record(path, {"options": options, **fields})

    return {
        f"transformers in this process, {TOKENS} tokens": bare,
        "/api/chat": lambda: post("/api/chat", messages=prompt_of(24)),
        "/api/generate": lambda: post("/api/generate", prompt=prompt_of(24)[0]["content"]),
    }


def _embedding(root, texts):
    return {
        f"transformers in this process, {TEXTS} texts embedded": bare_embedding(texts),
        "/api/embed": partial(root.record, "/api/embed", {"input": texts}),
    }


def _reranking(root, texts):
    tokenizer, query = AutoTokenizer.from_pretrained(RERANKER), "Which story is about a river?"
    model = AutoModelForSequenceClassification.from_pretrained(RERANKER)

    @torch.inference_mode()
    def bare():
        model(**tokenizer([query] * TEXTS, texts, padding=True, return_tensors="pt"))

    return {
        f"transformers in this process, {TEXTS} documents scored": bare,
        "/v1/rerank": partial(root.record, "/v1/rerank", {"query": query, "documents": texts}),
    }


def _seeing(root):
    """Each run has an image and a size of its own, so that nothing of it is cached."""
    processor, widths = AutoProcessor.from_pretrained(SMOLVLM), itertools.count(1280)
    model = AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=DTYPE).to(DEVICE)
    question = {"type": "text", "text": "Describe this."}

    def screenshot():
        picture = PIL.Image.radial_gradient("L").resize((next(widths), 720)).convert("RGB")
        picture.save(file := io.BytesIO(), "png")
        return file

    def bare():
        chat = [{"role": "user", "content": [{"type": "image"}, question]}]
        text = processor.apply_chat_template(chat, add_generation_prompt=True)
        inputs = processor(text=text, images=[PIL.Image.open(screenshot())], return_tensors="pt")
        _generate(model, inputs.to(DEVICE))

    def served():
        url = f"data:image/png;base64,{base64.b64encode(screenshot().getvalue()).decode()}"
        chat = [{"role": "user", "content": [{"type": "image_url", "image_url": url}, question]}]
        options = {"temperature": 0, "max_tokens": TOKENS, "ignore_eos": True}
        root.record("/v1/chat/completions", {"messages": chat, **options})

    return {
        f"transformers in this process, an image and {TOKENS} tokens": bare,
        "/v1/chat/completions": served,
    }


def routes(rounds=3):
    texts = [prompt_of(100)[0]["content"] for _ in range(TEXTS)]
    beside = ("--embedding-model", EMBEDDER, "--rerank-model", RERANKER)
    with running(colab_llm(SMOL, *beside)) as server:
        server.wait()
        compare(rounds, _text(server.root))
        compare(rounds, _embedding(server.root, texts))
        compare(rounds, _reranking(server.root, texts))
    with running(colab_llm(SMOLVLM)) as server:
        server.wait()
        compare(rounds, _seeing(server.root))


if __name__ == "__main__":
    targets.main(routes)
