import logging
import stat
from pathlib import Path

from colab_llm.server import logfile

log = logging.getLogger("colab_llm.test")


def test_the_log_rotates_and_every_file_is_private(tmp_path, monkeypatch):
    monkeypatch.setattr(logfile, "FILE_BYTES", 100)
    with logfile.logging_to(tmp_path / "log"):
        for number in range(20):
            log.info("Line %d", number)
    modes = {file.name: stat.S_IMODE(file.stat().st_mode) for file in tmp_path.iterdir()}
    assert modes == {"log": 0o600, "log.1": 0o600, "log.2": 0o600}
    assert (tmp_path / "log").read_text().endswith("Line 19\n")


def test_a_full_disk_neither_raises_nor_prints(capsys):
    with logfile.logging_to(Path("/dev/full")):
        log.info("A line")
    assert capsys.readouterr().err == ""
