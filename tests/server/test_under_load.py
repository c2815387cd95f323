"""One server under mixed load: a short soak, then each fault, then a crash loop."""

import pytest

from colab_llm.errors import EngineError
from tests.clients import wait_for
from tests.faults import SOUND, TOLD, engine_process, target

pytestmark = pytest.mark.once


def test_a_soak_and_each_fault_leave_no_wrong_answer_and_a_crash_loop_stops(tmp_path):
    with target(tmp_path, kinds=24) as faults:
        server = faults.server
        faults.traffic.run(clients=32, requests=160)
        assert faults.traffic.outcomes.keys() == SOUND
        wait_for(lambda: (now := server.activity().memory).preemptions and not now.held_pages)

        for fault in (faults.tunnel_dies, faults.client_stops_reading, faults.hub_refuses):
            assert faults.under_load(fault, clients=4, answers=5).keys() <= SOUND
        for fault in (faults.disk_is_too_small, faults.download_is_cut):
            assert faults.under_load(fault, clients=4, answers=5).keys() <= SOUND | {503}
        for fault in (faults.engine_runs_out_of_memory, faults.engine_hangs):
            seen = faults.under_load(fault, clients=8, answers=10)
            assert seen.keys() <= SOUND | TOLD and seen["error event"] + seen[500]
        assert "out of memory" in (tmp_path / "log").read_text()

        engine_process().kill()
        with pytest.raises(EngineError, match=r"twice in ten minutes.*want of RAM"):
            server.wait()
