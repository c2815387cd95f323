"""Child processes: how they are found or downloaded, started, supervised and ended."""
