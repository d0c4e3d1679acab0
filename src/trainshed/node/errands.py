"""Looking at a user's files for their job: in a process of that user's, where the server is not theirs."""

import asyncio
import importlib
import json
import os
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from trainshed.accounts import Account
from trainshed.node.plan import CannotStart, bare_environment, bare_program

PATIENCE = 90
_LONGEST_ANSWER = 4 << 20


async def errand(account: Account | None, function: Callable[[Any], object], argument: object) -> Any:
    """Call a function that needs the standard library alone. Its argument and its answer are JSON.

    The user can make the answer whatever they like. Raises CannotStart.
    """
    if account is None:
        return await asyncio.to_thread(function, argument)
    process = await asyncio.create_subprocess_exec(
        *bare_program("errands"),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=bare_environment(),
        user=account.uid,
        group=account.gid,
        extra_groups=list(account.groups),
        start_new_session=True,
        limit=_LONGEST_ANSWER,
    )
    assert process.stdin
    assert process.stdout
    try:
        async with asyncio.timeout(PATIENCE):
            process.stdin.write(json.dumps([function.__module__, function.__name__, argument]).encode())
            process.stdin.close()
            answer, refusal = json.loads(await process.stdout.readline())
            await process.wait()
    except (TimeoutError, ValueError) as error:
        raise CannotStart(f"a look at the job's files, as {account.name}, gave no answer") from error
    finally:
        if process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    if refusal:
        raise CannotStart(refusal)
    return answer


def main() -> None:
    module, name, argument = json.load(sys.stdin)
    try:
        print(json.dumps([getattr(importlib.import_module(module), name)(argument), ""]))
    except (CannotStart, OSError) as error:
        print(json.dumps([None, str(error)]))
