"""Speculative decoding: proposers make draft tokens, and one step verifies them all."""
