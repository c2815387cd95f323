"""A script: a PDF on standard input, and `{"text": ...}` or `{"error": ...}` on standard output."""

import contextlib
import io
import json
import resource
import sys

import pypdf

PAGES, CHARACTERS, MEMORY_BYTES = 500, 1_000_000, 2**30
_TOO_LONG = f"This PDF has over {PAGES} pages or {CHARACTERS:,} characters. Attach a part of it."


def read(pdf: bytes) -> dict[str, str]:
    pages = pypdf.PdfReader(io.BytesIO(pdf)).pages
    if len(pages) > PAGES:
        return {"error": _TOO_LONG}
    text = ""
    for page in pages:
        text += page.extract_text().strip() + "\n\n"
        if len(text) > CHARACTERS:
            return {"error": _TOO_LONG}
    if not text.strip():
        return {"error": "This PDF has no text: it may be a scan. Attach its pages as images."}
    return {"text": text.strip().encode(errors="replace").decode()}  # no lone surrogates


def main() -> None:
    with contextlib.suppress(ValueError):  # macOS has no such limit
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    try:
        result = read(sys.stdin.buffer.read())
    except (pypdf.errors.FileNotDecryptedError, pypdf.errors.DependencyError):
        result = {"error": "This PDF is encrypted. Print it to a new PDF, and attach that."}
    except MemoryError:
        raise
    except Exception:  # a damaged file can fail anywhere in the parser
        result = {"error": "This PDF cannot be read. Save it again, or paste its text."}
    json.dump(result, sys.stdout)


if __name__ == "__main__":
    main()
