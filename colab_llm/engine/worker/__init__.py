"""The engine's process: its start-up, its self-tests and its link to the server."""
