"""What a child inherits of our environment. Whoever starts it adds any secret that it needs."""

import os
import re
from pathlib import Path

_OURS = re.compile(r"COLAB_LLM_.*|HF_TOKEN|NGROK_AUTHTOKEN|TUNNEL_TOKEN", re.IGNORECASE)
_ANYONES = re.compile(r"TOKEN|KEY|SECRET|PASSW|CREDENTIAL", re.IGNORECASE)


def inherited(*, any_secrets: bool = True) -> dict[str, str]:
    """Without our options and secrets.

    An engine may need other programs' secrets, such as a Ray cluster's. A tunnel needs none.
    """
    return {
        name: value
        for name, value in os.environ.items()
        if not _OURS.fullmatch(name) and (any_secrets or not _ANYONES.search(name))
    }


def for_our_python(hub_token: str | None) -> dict[str, str]:
    """The variables to add for a child that imports this package."""
    variables = {"HF_TOKEN": hub_token} if hub_token else {}
    # The package may be here by the working folder alone, which -P keeps off a child's path.
    home = Path(__file__).parents[2]
    if home.name not in ("site-packages", "dist-packages"):
        paths = filter(None, [str(home), os.environ.get("PYTHONPATH")])
        variables["PYTHONPATH"] = os.pathsep.join(paths)
    return variables
