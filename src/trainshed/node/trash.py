"""Removes the folders that jobs have written in."""

import asyncio
import logging
import subprocess
from pathlib import Path
from typing import NoReturn

from trainshed.cluster.store import Store

log = logging.getLogger(__name__)

AT_ONCE = 500
PAUSE = 0.25
"""Seconds between removals, so that many short jobs share one `rm`."""


class Trash:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._folders: asyncio.Queue[Path] = asyncio.Queue()

    def add(self, folder: Path) -> None:
        """It goes once the change that made it unwanted is on the disk."""
        self._folders.put_nowait(folder)

    async def run(self) -> NoReturn:
        while True:
            folders = [await self._folders.get()]
            folders += [self._folders.get_nowait() for _ in range(min(self._folders.qsize(), AT_ONCE))]
            await self._store.durable()
            if complaint := await remove(*folders):
                log.warning("a job's folder was not wholly removed: %s", complaint)
            if self._folders.qsize() < AT_ONCE:
                await asyncio.sleep(PAUSE)


async def remove(*folders: Path) -> str:
    """Returns any complaint. `rm` follows no link, and unlike `shutil.rmtree` copes with any depth."""
    try:
        process = await asyncio.create_subprocess_exec(
            "/bin/rm", "-rf", "--", *folders, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE
        )
    except OSError as error:
        return f"cannot run rm: {error}"
    return (await process.communicate())[1].decode(errors="replace").partition("\n")[0]
