"""Run as `vllm serve`: loads the middleware as vLLM does, and answers with what it was given."""

import argparse
import importlib
import json
import os
import sys

import uvicorn

parser = argparse.ArgumentParser(allow_abbrev=False)
for option in ("--host", "--port", "--middleware", "--served-model-name"):
    parser.add_argument(option)
options, _ = parser.parse_known_args()
print("starting with", os.environ["VLLM_API_KEY"], os.environ.get("HF_TOKEN"), flush=True)


async def app(scope, receive, send):
    body = json.loads((await receive())["body"] or "{}")
    print("received", body, flush=True)
    listed = {"id": options.served_model_name, "owned_by": "vllm", "max_model_len": 64}
    given = {"arguments": sys.argv[1:], "environment": dict(os.environ), "pid": os.getpid()}
    chunk = {"choices": [{"text": json.dumps(given | {"body": body}), "finish_reason": "stop"}]}
    reply = {
        "/v1/models": json.dumps({"data": [listed]}),
        "/tokenize": json.dumps({"tokens": [1, 2, 3]}),
    }.get(scope["path"], f"data: {json.dumps(chunk)}\n\n")
    await send({"type": "http.response.start", "status": 200})
    await send({"type": "http.response.body", "body": reply.encode()})


module, name = options.middleware.rsplit(".", 1)
guarded = getattr(importlib.import_module(module), name)(app)
uvicorn.run(guarded, host=options.host, port=int(options.port), lifespan="off", ws="none")
