"""A pseudo-terminal for the interactive chat, whose line history goes into the folder `state`."""

import os
import re
import select
import signal
import subprocess

PATIENCE_SECONDS = 120


class Terminal:
    """A command on a pseudo-terminal that is its controlling one, so that Ctrl-C is a signal."""

    def __init__(self, command, state, environment):
        self._master, slave = os.openpty()
        self._unread = self.transcript = ""

        def attach():
            signal.signal(signal.SIGINT, signal.SIG_DFL)  # a background job inherits it ignored
            os.login_tty(slave)

        environment = environment | {"PROMPT_TOOLKIT_NO_CPR": "1", "XDG_STATE_HOME": str(state)}
        environment.pop("SLUICE_HISTORY", None)
        self.process = subprocess.Popen(command, env=environment, preexec_fn=attach)
        os.close(slave)

    def type(self, keys):
        """Wait for the line editor, which turns bracketed paste on once it reads keys, and type."""
        self.expect(r"\x1b\[\?2004h")
        self.press(keys)

    def press(self, keys):
        os.write(self._master, keys.encode())

    def expect(self, pattern):
        while not (match := re.search(pattern, self._unread)):
            assert select.select([self._master], [], [], PATIENCE_SECONDS)[0], self.transcript[-2000:]
            text = os.read(self._master, 4096).decode(errors="replace")
            self._unread += text
            self.transcript += text
        self._unread = self._unread[match.end() :]
        return match

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self._master)
