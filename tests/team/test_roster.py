"""Which key a name gets, on this machine and on others."""

import errno
import json
import os
import shutil
import stat
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from colab_llm.errors import ColabLLMError, RequestError, SettingsError
from colab_llm.team import roster
from colab_llm.team.members import KeyMaker
from colab_llm.team.roster import Team

OWNER = "the-owners-own-key"
SERIAL = "0123456789abcdef" * 2
# From `openssl kdf SCRYPT` and `openssl dgst -mac HMAC`. Links that were sent depend on these.
ANA = "sk-n34qrb4jrav6revnjpesmttva7sdug3t"
ANAS_TAG = "e3320889104417f931edc560ee4f491b"
MAKER = KeyMaker(OWNER)
# What the first release wrote and printed, given --teammates ana,bo,cy,dee: bo was revoked, cy was
# revoked and added again, and the guest's key was replaced.
V1 = json.loads(Path(__file__).with_name("keys_v1.json").read_text())


@pytest.fixture(scope="module", autouse=True)
def _stretch_the_owners_key_once():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(roster, "KeyMaker", lambda key: MAKER if key == OWNER else KeyMaker(key))
        yield


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(roster, "time", clock := SimpleNamespace(time=lambda: 1000))
    return clock


@pytest.fixture
def v1(tmp_path):
    (tmp_path / "keys/v1").mkdir(parents=True)
    for name in V1["files"]:
        (tmp_path / "keys/v1" / name).touch()
    return tmp_path


def start(folder, *listed, owner=OWNER):
    return Team(owner, listed, folder)


def keys(team):
    return {member.name: member.key for member in team.members[1:]}


def works(team, *given):
    return [key for key in given if team.identify(key.encode())]


def test_a_key_follows_from_the_owners_key_and_the_stores_random_value(tmp_path, monkeypatch):
    monkeypatch.setattr(roster.secrets, "token_hex", lambda _: SERIAL)
    assert keys(start(tmp_path, "ana"))["ana"] == ANA


@pytest.mark.parametrize(("listed", "works_on"), [(["ana"], 1), ([" Ana ", "ana"], 1), (["bo"], 0)])
def test_a_listed_name_keeps_its_key_and_has_it_only_while_listed(tmp_path, listed, works_on):
    first = keys(start(tmp_path, "ana"))
    team = start(tmp_path, *listed)
    assert len(works(team, first["ana"])) == works_on and team.guest.key == first["guest"]


def test_no_key_works_without_its_store(tmp_path):
    first = keys(start(tmp_path / "here", "ana"))
    assert works(start(tmp_path / "a fresh runtime", "ana"), *first.values()) == []


def test_an_added_name_is_kept_without_being_listed(tmp_path):
    cy = start(tmp_path).add("Cy")
    assert start(tmp_path).members[2:] == [cy]


def test_another_owner_has_other_keys_and_revocations(tmp_path):
    ours, other = keys(start(tmp_path, "ana")), start(tmp_path, "ana", owner=OWNER + "!")
    assert works(other, *ours.values()) == []
    other.revoke("ana")
    assert keys(start(tmp_path, "ana")) == ours


def test_a_name_has_one_key_however_it_is_typed(tmp_path):
    team = start(tmp_path)
    assert team.add("José  Silva") == team.add("JOSE\u0301\u00a0SILVA\n")
    assert team.add("प्रिया").name == "प्रिया"


@pytest.mark.parametrize(
    "entry", ["", "Owner", "../x", "a/b", "<b>", "a\x1b", "a\u202eb", "x" * 65, "a:2", "a:", "a:b"]
)
def test_a_bad_name_is_refused(tmp_path, entry):
    with pytest.raises(RequestError, match="name"):
        start(tmp_path).add(entry)
    with pytest.raises(SettingsError, match="--teammates"):
        start(tmp_path, entry)


def test_a_revocation_outlives_a_restart_and_so_does_the_next_key(tmp_path):
    old = keys(team := start(tmp_path, "ana"))["ana"]
    team.revoke("ANA")
    team = start(tmp_path, "ana")
    assert list(keys(team)) == ["guest"] and "ana was revoked" in team.notes[0]
    new = team.add("ana").key
    assert team.notes == () and works(start(tmp_path, "ana"), old, new) == [new]


def test_a_name_can_be_revoked_while_it_is_not_listed(tmp_path):
    old = keys(start(tmp_path, "ana"))["ana"]
    start(tmp_path).revoke("ana")
    assert works(start(tmp_path, "ana"), old) == []


def test_revoking_the_guest_replaces_its_key_for_good_and_for_every_server(tmp_path):
    team, other = start(tmp_path), start(tmp_path)
    old = team.guest.key
    team.revoke("guest")
    other.refresh()
    assert works(team, old, team.guest.key) == [team.guest.key]
    assert start(tmp_path).guest == other.guest == team.guest


def test_a_key_ends_at_its_expiry_and_no_clock_brings_it_back(tmp_path, clock):
    cy, ended = start(tmp_path).add("cy", timedelta(hours=1)), []
    team = start(tmp_path)
    clock.time = lambda: 4599
    assert works(team, cy.key)
    with team.watching(cy, lambda: ended.append(True)):
        clock.time = lambda: 4600
        assert not works(team, cy.key)
        team.refresh()
    clock.time = lambda: 1000
    assert ended and not works(start(tmp_path, "cy"), cy.key)


def test_adding_a_name_again_keeps_its_expiry_unless_another_is_given(tmp_path, clock):
    team = start(tmp_path)
    cy = team.add("cy", timedelta(hours=1))
    assert team.add("cy") == cy
    assert team.add("cy", timedelta(hours=2)) == replace(cy, expires_at=8200)


def test_the_store_is_private_and_holds_no_key(tmp_path):
    issued = keys(team := start(tmp_path, "ana", "bo"))
    team.revoke("ana")
    [folder] = (tmp_path / "keys/v2").iterdir()
    stored = "".join(file.name + file.read_text() for file in folder.iterdir())
    assert not any(key.removeprefix("sk-") in stored for key in (OWNER, *issued.values()))
    modes = {stat.S_IMODE(file.stat().st_mode) for file in folder.iterdir()}
    assert (modes, stat.S_IMODE(folder.stat().st_mode)) == ({0o600}, 0o700)


@pytest.mark.parametrize("damage", ["garbage", "tombstone lost", "old file synced back"])
def test_damage_to_the_store_brings_no_key_back(tmp_path, damage):
    old = keys(team := start(tmp_path, "ana"))["ana"]
    [grant] = tmp_path.rglob(f"{ANAS_TAG}.*")
    content = grant.read_bytes()
    team.revoke("ana")
    if damage == "garbage":
        for file in grant.parent.iterdir():
            file.write_bytes(b"\0{garbage")
    elif damage == "tombstone lost":
        grant.with_suffix(".revoked").unlink()
    else:
        grant.write_bytes(content)
    assert works(start(tmp_path, "ana"), old) == []


def test_a_store_that_cannot_be_read_stops_the_start(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(SettingsError, match="Cannot read the key store"):
        start(tmp_path / "file", "ana")


def test_on_a_full_disk_a_key_is_still_revoked_and_the_owner_is_told(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    old = keys(team := start(tmp_path, "ana"))["ana"]
    monkeypatch.setattr(Path, "touch", full)
    with pytest.raises(ColabLLMError, match="only until a restart: No space"):
        team.revoke("ana")
    assert works(team, old) == works(start(tmp_path, "ana"), old) == []


def test_a_revocation_while_the_disk_is_away_is_recorded_once_it_is_back(tmp_path):
    old = keys(team := start(tmp_path / "drive", "ana"))["ana"]
    (tmp_path / "drive").rename(tmp_path / "unmounted")
    with pytest.raises(ColabLLMError, match="keeps trying"):
        team.revoke("ana")
    (tmp_path / "unmounted").rename(tmp_path / "drive")
    team.refresh()
    assert team.notes[1:] == () and works(start(tmp_path / "drive", "ana"), old) == []


def test_of_a_v1_store_the_live_keys_work_on_and_the_revoked_stay_dead(v1):
    for _ in range(2):
        team = start(v1, "ana", "bo", "cy", "dee")
        assert keys(team) == V1["live"] and works(team, *V1["revoked"]) == []
    assert team.add("bo").key not in V1["revoked"]


def test_a_migrated_key_that_is_revoked_stays_dead_if_the_store_migrates_again(v1):
    team = start(v1, "ana")
    team.revoke("ana")
    team.revoke("guest")
    shutil.rmtree(v1 / "keys/v2")
    assert works(start(v1, "ana"), *V1["live"].values(), *V1["revoked"]) == []


def test_without_a_v1_store_none_of_its_keys_work(tmp_path):
    team = start(tmp_path, "ana", "bo", "cy", "dee")
    assert works(team, *V1["live"].values(), *V1["revoked"]) == []


ACTIONS = st.sampled_from(["add", "revoke", "restart", "lose the store"])


@settings(max_examples=40)
@given(st.lists(st.tuples(ACTIONS, st.booleans(), st.sampled_from(["ana", "bo", "guest"]))))
def test_no_revoked_key_comes_back_on_either_of_two_servers(tmp_path_factory, steps):
    folder = tmp_path_factory.mktemp("keys")
    teams, revoked = [start(folder, "ana"), start(folder, "ana")], set()
    for action, which, name in steps:
        team = teams[which]
        if action == "lose the store":
            folder = tmp_path_factory.mktemp("keys")
            teams = [start(folder, name), start(folder, "ana")]
        elif action == "restart":
            teams[which] = start(folder, name)
        elif action == "add":
            assert works(team, team.add(name).key)
        elif key := keys(team).get(name):
            team.revoke(name)
            revoked.add(key)
        for team in teams:
            team.refresh()
            assert works(team, *revoked) == []
