"""The command line: `python -m colab_llm` and `colab-llm`."""
