"""The parts of requests and answers that several dialects share."""
