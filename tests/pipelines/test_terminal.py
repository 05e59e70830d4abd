"""Progress, on a real terminal device and off it."""

import os
import pty
import re
import signal
import threading
from contextlib import suppress

from tests.pipelines.commands import wait_until

SHOW_CURSOR, HIDE_CURSOR = "\x1b[?25h", "\x1b[?25l"
COUNTS = {"name": "[red]net", "factory": "nets.py:counts"}


class Terminal:
    def __init__(self):
        self.screen, self.device = pty.openpty()
        self.received = b""
        self.reader = threading.Thread(target=self._read, daemon=True)
        self.reader.start()

    def _read(self):
        with suppress(OSError):
            while chunk := os.read(self.screen, 1 << 16):
                self.received += chunk

    def start(self, project, *arguments):
        prelude = (
            f"import os; device = os.open({os.ttyname(self.device)!r}, os.O_RDWR | os.O_NOCTTY); os.dup2(device, 1)"
        )
        environment = {"TERM": "xterm", "COLUMNS": "120"}
        return project.start("ConvertAll", "--config", "list.yaml", *arguments, env=environment, prelude=prelude)

    @property
    def text(self):
        return self.received.decode(errors="replace")

    def shows(self, pattern):
        return re.search(pattern, re.sub(r"\x1b\[[?\d;]*\w", "", self.text))

    @property
    def is_restored(self):
        return self.text.rfind(SHOW_CURSOR) > self.text.rfind(HIDE_CURSOR) >= 0


def test_a_terminal_shows_each_running_stage_with_its_bar_and_the_batchs_count(project):
    project.list(COUNTS)
    terminal = Terminal()
    started = terminal.start(project, "--workers", "2")
    wait_until(lambda: terminal.shows(r"export +\[red\]net/none .* 2/5 counting"), "the bar is drawn")
    assert terminal.shows(r"bundles .* 0/1")
    project.write("seen", "")
    assert started.wait().status == 0
    wait_until(lambda: terminal.shows("1 verified"), "the table is printed")
    assert terminal.is_restored
    assert terminal.text.rfind(SHOW_CURSOR) < terminal.text.rfind("model ")
    assert terminal.shows(r"export +\[red\]net/none: done in")


def test_the_terminal_is_given_back_even_after_a_kill(project):
    project.list(COUNTS)
    terminal = Terminal()
    started = terminal.start(project)
    wait_until(lambda: terminal.shows("counting"), "the bar is drawn")
    os.kill(started.pid, signal.SIGKILL)
    started.wait()
    wait_until(lambda: terminal.is_restored, "the cursor is back")


def test_a_log_gets_one_plain_line_for_a_stages_start_and_one_for_its_end(project):
    project.list(COUNTS)
    project.write("seen", "")
    output = project.run("Export", "--config", "list.yaml", "--model", COUNTS["name"])
    assert re.findall(r"export +\[red\]net/none: (\w+)", output) == ["started", "done"]
    assert "\x1b" not in output
