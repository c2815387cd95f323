"""The `models` command."""

import textwrap

from colab_llm.hub import catalogue


def describe_models() -> str:
    """Two lines for each, since a row of the table would be wider than most terminals."""
    lines = []
    for repo, good_for, size, context, can in catalogue.rows():
        lines += [
            repo,
            f"    {good_for:<29}{size:>8}  {context:>5} context on a T4  {can}".rstrip(),
        ]
    advice = "Serve one with --repo-id. `plan --gpu T4 --repo-id ...` reads the repo's own files."
    return "\n".join([*lines, "", textwrap.fill(f"{catalogue.NOTE} {advice}", 88)])
