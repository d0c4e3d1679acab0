"""Files that are never seen half written, and sockets in folders of any depth."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

StrPath = str | os.PathLike[str]


def replace_file(path: StrPath, content: bytes, *, sync: bool = True) -> None:
    draft = f"{path}.new"
    with open(draft, "wb") as file:
        file.write(content)
        if sync:
            file.flush()
            os.fsync(file.fileno())
    os.replace(draft, path)


@contextmanager
def socket_address(folder: StrPath) -> Iterator[str]:
    """A short name for the folder's socket. A Unix socket's address holds only 107 bytes."""
    descriptor = os.open(folder, os.O_PATH)
    try:
        yield f"/proc/self/fd/{descriptor}/socket"
    finally:
        os.close(descriptor)
