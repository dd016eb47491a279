"""The installed command on a real pseudo-terminal."""

import fcntl
import os
import pty
import re
import select
import struct
import subprocess
import termios
import threading
import time
from contextlib import suppress

from tests.helpers import COMMAND, wait_until

CODES = re.compile(rb"\x1b\[[0-9;?]*[a-zA-Z]")
OVERLAP = 1000  # bytes that a text may take, with its codes


class Terminal:
    def __init__(self, *arguments, **variables):
        self.master, slave = pty.openpty()
        fcntl.ioctl(slave, termios.TIOCSWINSZ, struct.pack("HHHH", 24, 80, 0, 0))
        self.slave = slave
        self.process = self._start(arguments, {"TERM": "xterm-256color"} | variables)
        os.set_blocking(self.master, False)
        self.output, self._is_open = b"", True
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _start(self, arguments, variables):
        return subprocess.Popen(
            [COMMAND, *map(str, arguments)],
            preexec_fn=lambda: os.login_tty(self.slave),
            pass_fds=[self.slave],
            env=os.environ | variables,
        )

    def _read(self):
        while self._is_open:
            with suppress(OSError):
                if select.select([self.master], [], [], 0.02)[0]:
                    self.output += os.read(self.master, 65536)

    def shows(self, text, since=0, patience=120):
        searched = since

        def is_shown():
            nonlocal searched
            start, searched = max(since, searched - OVERLAP), len(self.output)
            return text.encode() in CODES.sub(b"", self.output[start:searched])

        wait_until(is_shown, patience)

    def is_silent_for(self, seconds):
        before = len(self.output)
        time.sleep(seconds)
        return len(self.output) == before

    def type(self, keys):
        os.write(self.master, keys.encode())

    def hang_up(self):
        self._is_open = False
        self._reader.join()
        os.close(self.slave)
        os.close(self.master)
