"""How long a row will take on the machine at hand, going by the rows that have been measured."""

from collections.abc import Sequence

from colab_llm.bench.report import ResultRow


def expected_seconds(users: int, prompt: int, tokens: int, rows: Sequence[ResultRow]) -> float:
    measured = [(row, row.speed) for row in rows if row.speed]
    if not measured:
        return 0
    # The median user waits for about half of the prompts. A short prompt's wait is mostly
    # overhead, so the best rate is the truest.
    prefill = min(s.first_token_seconds / (r.prompt * (r.users + 1) / 2) for r, s in measured)
    # A step of n users takes between one and n times a step of one.
    row, speed = min(measured, key=lambda each: (abs(each[0].users - users), -each[0].prompt))
    step = row.users / (speed.decode_tokens_per_second or speed.total_tokens_per_second)
    return float(users * prompt * prefill + tokens * step * (users / row.users) ** 0.7)
