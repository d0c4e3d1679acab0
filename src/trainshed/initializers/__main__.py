"""`python -m trainshed.initializers dataset|model FOLDER`, set up by the variables that Kubeflow's images read."""

import os
import sys
from pathlib import Path

from trainshed.initializers.sources import FetchError, Request, fetch


def main(what: str, target: str) -> None:
    uri = os.environ.get("STORAGE_URI")
    if not uri:
        print(f"The job names no {what}, so there is nothing to fetch.")
        return
    ignored = [pattern.strip() for pattern in os.environ.get("IGNORE_PATTERNS", "").split(",") if pattern.strip()]
    try:
        fetch(Request(what, uri, Path(target), ignored, os.environ))
    except FetchError as error:
        sys.exit(f"trainshed: cannot fetch the {what} {uri}: {error}")
    print(f"Fetched {uri} into {target}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
