"""Faults, each injected into one shared server while clients keep it busy."""

import httpx
import pytest

from tests.clients import wait_for
from tests.faults import SOUND, TOLD, engine_process, target

pytestmark = pytest.mark.once


@pytest.fixture(scope="module")
def faults(tmp_path_factory):
    with target(tmp_path_factory.mktemp("faults"), kinds=24) as faults:
        yield faults


def test_a_soak_preempts_gives_no_wrong_answer_and_frees_every_block(faults):
    faults.traffic.outcomes.clear()
    faults.traffic.run(clients=32, requests=160)
    assert faults.traffic.outcomes.keys() == SOUND
    wait_for(lambda: (now := faults.server.activity().memory).preemptions and not now.held_pages)


@pytest.mark.parametrize("fault", ["tunnel_dies", "client_stops_reading", "hub_refuses"])
def test_other_clients_do_not_notice_when(faults, fault):
    assert faults.under_load(getattr(faults, fault), clients=4, answers=5).keys() <= SOUND


@pytest.mark.parametrize("fault", ["disk_is_too_small", "download_is_cut"])
def test_a_switch_costs_only_503s_when_its(faults, fault):
    assert faults.under_load(getattr(faults, fault), clients=4, answers=5).keys() <= SOUND | {503}


def test_open_requests_are_told_when_the_engine_runs_out_of_memory(faults):
    seen = faults.under_load(faults.engine_runs_out_of_memory, clients=8, answers=10)
    assert seen.keys() <= SOUND | TOLD and seen["error event"] + seen[500]
    assert "out of memory" in faults.server.settings.log_file.read_text()


def test_open_requests_are_told_when_the_engine_hangs(faults):
    seen = faults.under_load(faults.engine_hangs, clients=8, answers=10)
    assert seen.keys() <= SOUND | TOLD and seen["error event"] + seen[500]


def test_yet_another_crash_keeps_the_url_and_health_says_why(faults):
    url = faults.server.url
    engine_process().kill()
    reason = wait_for(lambda: httpx.get(f"{faults.server.local_url}/health").json().get("reason"))
    assert "want of RAM" in reason and faults.server.url == url
