"""One running server: its start and stop, the state that its owner is shown, and its log."""

from colab_llm.server.lifecycle import Server, running

# The notebook's first cell looks `running` up under this module's name, in any version.
__all__ = ["Server", "running"]
