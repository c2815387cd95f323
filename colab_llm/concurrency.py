"""Coroutines side by side. A TaskGroup would wrap the one error that matters in a group."""

import asyncio
from collections.abc import Coroutine
from typing import Any

Job = Coroutine[Any, Any, object]


async def together(*jobs: Job, until: str = asyncio.FIRST_EXCEPTION) -> None:
    """Those still running at the end are cancelled, and have cleaned up before this returns."""
    tasks = [asyncio.create_task(job) for job in jobs]
    try:
        ended, _ = await asyncio.wait(tasks, return_when=until)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    for task in ended:
        task.result()
