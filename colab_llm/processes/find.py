"""Programs that are on this machine already."""

import platform
import shutil
from dataclasses import dataclass
from pathlib import Path

from colab_llm.errors import ProgramError


@dataclass(frozen=True)
class Executable:
    path: str
    notes: tuple[str, ...] = ()


def installed(name: str, chosen: Path | None) -> Executable | None:
    """The one that the option of this name chose, else the one on PATH."""
    # Path drops a leading "./", so the working folder is tried ahead of PATH.
    if found := (chosen and shutil.which(chosen.absolute())) or shutil.which(str(chosen or name)):
        return Executable(str(found))
    if chosen:
        raise ProgramError(
            f"--{name} names {chosen}, which is not an executable file. "
            "Correct the path, run chmod +x on it, or leave the option out.",
            final=True,
        )
    return None


def no_build(name: str, instead: str) -> ProgramError:
    return ProgramError(
        f"No download of {name} is known for {platform.system()} on {platform.machine()}. "
        f"{instead}",
        final=True,
    )
