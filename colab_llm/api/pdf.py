"""POST /page/pdf: the text of a PDF that is attached in the chat page."""

import asyncio
import contextlib
import json
import sys
from pathlib import Path
from subprocess import DEVNULL, PIPE

from fastapi import APIRouter, Request

from colab_llm.concurrency import CALLER, FairSemaphore
from colab_llm.errors import RequestError
from colab_llm.processes.environment import inherited

SECONDS = 30
_READER = Path(__file__).with_name("pdf_reader.py")
_TOO_HARD = "This PDF takes too long or too much memory to read. Attach fewer of its pages."


def routes() -> APIRouter:
    router = APIRouter()
    turns = FairSemaphore(1)  # Colab has two cores, and the engine needs one

    @router.post("/page/pdf")
    async def read(request: Request) -> dict[str, str]:
        pdf = await request.body()
        async with turns.turn(CALLER.get()):
            return {"text": await _text_of(pdf)}

    return router


async def _text_of(pdf: bytes) -> str:
    """In a process of its own: a small PDF can take any time and memory, and a thread cannot be
    stopped."""
    reader = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", _READER),
        stdin=PIPE,
        stdout=PIPE,
        stderr=DEVNULL,  # its warnings quote the document
        env=inherited(any_secrets=False),
        start_new_session=True,
    )
    try:
        output, _ = await asyncio.wait_for(reader.communicate(pdf), SECONDS)
    except TimeoutError:
        raise RequestError(_TOO_HARD) from None
    finally:
        with contextlib.suppress(ProcessLookupError):
            reader.kill()
        await reader.wait()
    result: dict[str, str] = {"error": _TOO_HARD} if reader.returncode else json.loads(output)
    if "error" in result:
        raise RequestError(result["error"])
    return result["text"]
