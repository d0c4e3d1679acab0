"""The sockets on which a supervisor hears from its job's user. Its own socket is the server's alone."""

import os
import socket
from pathlib import Path

from trainshed.accounts import Account
from trainshed.files import socket_address

RSH, TERMINAL = "rsh", "terminal"


def listen(door: Path, account: Account | None) -> socket.socket:
    door.mkdir()
    door.chmod(0o711)
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with socket_address(door) as address:
        listener.bind(address)
        if account:
            os.chown(address, account.uid, account.gid)
    listener.listen()
    return listener


def knock(door: str | Path) -> socket.socket | None:
    """None if nobody listens there, or not yet."""
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    try:
        with socket_address(door) as address:
            connection.connect(address)
    except FileNotFoundError, ConnectionRefusedError, PermissionError:
        connection.close()
        return None
    return connection
