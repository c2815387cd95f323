"""What a key could learn by timing. Time follows the engine's work, which can be counted."""

from unittest.mock import patch

from tests.local_engine import job, run, start

PROMPT = range(100, 165)  # four blocks and a token


def test_another_keys_prompt_saves_the_engine_no_work_whether_it_is_done_or_under_way(tiny):
    engine, _ = start(tiny, speculate=False)

    def computed(*callers):
        jobs = [job(number, PROMPT, 1, caller=caller) for number, caller in enumerate(callers)]
        with patch.object(engine.runner, "hidden_states", wraps=engine.runner.hidden_states) as spy:
            run(engine, *jobs)
        return sum(len(chunk.tokens) for call in spy.call_args_list for chunk in call.args[0])

    assert [computed(caller) for caller in ("ana:1", "bo:1", "ana:2")] == [65] * 3
    assert computed("cy:1", "di:1") == 2 * 65
    assert computed("ana:1") == 1
