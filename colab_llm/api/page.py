"""The chat page. Its files are open to anyone: they hold no secret, and the page asks for a key."""

from pathlib import Path

from fastapi import APIRouter, Request, Response
from starlette.staticfiles import StaticFiles

from colab_llm.api import maths, pdf

_FOLDER = Path(__file__).parents[1] / "web"
_FILES = {"/": "index.html"} | {
    f"/web/{file.name}": file.name
    for file in _FOLDER.iterdir()
    if file.suffix in (".js", ".css", ".svg")
}
OPEN_PATHS = frozenset(_FILES)

_HEADERS = {
    # With no Trusted Types policy, the browser refuses any string as HTML, even from our own code.
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "Referrer-Policy": "no-referrer",  # a link in an answer must not give away the server's URL
    "X-Content-Type-Options": "nosniff",
    "X-Robots-Tag": "noindex",
    "Cache-Control": "no-cache",  # kept, but checked by its ETag
}


def routes() -> APIRouter:
    router = APIRouter(include_in_schema=False)
    files = StaticFiles(directory=_FOLDER)

    def add(path: str, name: str) -> None:
        @router.api_route(path, methods=["GET", "HEAD"])
        async def send(request: Request) -> Response:
            response = await files.get_response(name, request.scope)
            response.headers.update(_HEADERS)
            return response

    for path, name in _FILES.items():
        add(path, name)
    for behind_the_key in (maths, pdf):
        router.include_router(behind_the_key.routes())
    return router
