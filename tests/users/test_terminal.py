"""`trainshed run -it`, at a real terminal."""

import fcntl
import os
import select
import termios
from contextlib import contextmanager

from tests.node.pods import document
from tests.shed import PATIENCE, eventually
from tests.users.box import UIDS


class Terminal:
    def __init__(self, shed, *words):
        self.fd, theirs = os.openpty()
        termios.tcsetwinsize(self.fd, (30, 100))
        self.process = shed.spawn(
            *("run", "-it", *words),
            **dict.fromkeys(("stdin", "stdout", "stderr"), theirs),
            env={"PS1": "ready> "},
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        )
        os.close(theirs)
        self._unread = ""

    def expect(self, text):
        while text not in self._unread:
            assert select.select([self.fd], [], [], PATIENCE)[0], f"no {text!r} in {self._unread!r}"
            self._unread += os.read(self.fd, 4096).decode()
        self._unread = self._unread.partition(text)[2]

    def type(self, keys, answer=""):
        os.write(self.fd, keys.encode())
        if answer:
            self.expect(answer)

    def close(self):
        if self.fd is not None:
            os.close(self.fd)
        self.fd = None


@contextmanager
def at_terminal(shed, *words):
    terminal = Terminal(shed, *words)
    try:
        yield terminal
    finally:
        terminal.process.kill()
        terminal.process.wait()
        terminal.close()


def test_a_shell_has_its_gpu_its_window_its_keys_and_its_exit_code(box):
    with at_terminal(box.ada, "--gpus", 1, "--", "bash", "--norc") as terminal:
        terminal.expect("ready> ")
        terminal.type('echo "$(id -u) has ${#CUDA_VISIBLE_DEVICES}"; stty size\r', f"{UIDS['ada']} has 1\r\n30 100")
        termios.tcsetwinsize(terminal.fd, (40, 120))
        terminal.type("until [ \"$(stty size)\" = '40 120' ]; do sleep 0.05; done; echo resize''d\r", "resized")
        terminal.type("sh -c 'echo sleep\"\"ing; exec sleep 600'\r", "sleeping")
        terminal.type("\x03", "ready> ")
        terminal.type("exit 7\r")

        assert terminal.process.wait(PATIENCE) == 7
        assert termios.tcgetattr(terminal.fd)[3] & termios.ICANON


def test_a_job_ends_with_its_client_even_if_it_ignores_the_hang_up(box):
    deaf = "trap '' HUP TERM; echo holding; sleep 600"
    with at_terminal(box.ada, "--name", "orphan", "--gpus", 1, "--grace", "0", "--", "sh", "-c", deaf) as terminal:
        terminal.expect("holding")

    assert "TerminalClosed" in box.root.until("orphan", "Failed")["message"]


def test_whoever_is_at_the_terminal_is_warned_of_a_stop(box):
    with at_terminal(box.ada, "--name", "warned", "--grace", "10m", "--", "bash", "--norc") as terminal:
        terminal.expect("ready> ")
        box.api("olga").http.post("/trainshed/v1/namespaces/default/jobs/warned/hold").raise_for_status()
        terminal.expect("will be killed in 600s")
        terminal.type("exit 1\r", "warned is on hold")
        box.api("olga").http.post("/trainshed/v1/namespaces/default/jobs/warned/release").raise_for_status()
        terminal.expect("ready> ")


def test_a_waiting_job_is_cancelled_when_its_terminal_closes(box):
    olga = box.api("olga")
    olga.http.post("/trainshed/v1/queues/paused/create", json={"gpus": 0}).raise_for_status()
    olga.patch(document("ClusterQueue", "paused", "kueue.x-k8s.io/v1beta2"), {"spec": {"stopPolicy": "Hold"}})
    with at_terminal(box.bob, "--name", "impatient", "--queue", "paused", "--", "sh") as terminal:
        terminal.expect("impatient is waiting")
        terminal.close()

        box.root.until("impatient", "Cancelled")
        eventually(lambda: terminal.process.poll() is not None)


def test_it_needs_a_terminal(box):
    assert "needs a terminal" in box.bob("run", "-it", "--", "sh", code=2).stderr
