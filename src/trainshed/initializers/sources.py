"""Copying from the Hugging Face Hub, an S3 bucket or this machine into a folder."""

import shutil
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple
from urllib.parse import unquote

_MODEL_FILES = ["*.json", "*.safetensors", "*.model", "*.txt", "*.gguf"]
"""What Kubeflow's image takes from the Hub, where a model often has its weights in several formats."""


class FetchError(Exception):
    pass


class Request(NamedTuple):
    what: str
    """`dataset` or `model`."""
    uri: str
    target: Path
    ignored: list[str]
    settings: Mapping[str, str]

    def wants(self, name: str) -> bool:
        return not any(fnmatch(name, pattern) for pattern in self.ignored)

    def setting(self, name: str) -> str | None:
        return self.settings.get(name) or None

    def place_for(self, name: str) -> Path:
        if ".." in PurePosixPath(name).parts:
            raise FetchError(
                f'"{name}" would be written outside {self.target}; rename it, or add it to IGNORE_PATTERNS'
            )
        path = self.target / name.lstrip("/")
        path.parent.mkdir(parents=True, exist_ok=True)
        return path


def fetch(request: Request) -> None:
    scheme, _, location = request.uri.partition("://")
    source = {"hf": _from_hub, "s3": _from_s3, "file": _from_disk}.get(scheme)
    if source is None:
        raise FetchError("it must start with hf://, s3:// or file://")
    try:
        source(request, location)
    except OSError as error:
        raise FetchError(str(error)) from error


def _from_hub(request: Request, location: str) -> None:
    with _extra("hf"):
        from huggingface_hub import snapshot_download
    is_model = request.what == "model"
    try:
        snapshot_download(
            # A dataset's address may go on to a file or folder. That is for the trainer, and all of it is fetched.
            location if is_model else "/".join(location.split("/")[:2]),
            repo_type=request.what,
            local_dir=request.target,
            allow_patterns=_MODEL_FILES if is_model else None,
            ignore_patterns=request.ignored,
            token=request.setting("ACCESS_TOKEN"),
        )
    except ValueError as error:
        raise FetchError(str(error)) from error


def _from_s3(request: Request, location: str) -> None:
    with _extra("s3"):
        from botocore.exceptions import BotoCoreError, ClientError
    bucket, _, prefix = location.partition("/")
    try:
        client, found = _s3_client(request), False
        for page in client.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix):
            for key in (entry["Key"] for entry in page.get("Contents", ())):
                name = _name_below(prefix, key)
                found |= name is not None
                if name and request.wants(key):
                    client.download_file(bucket, key, str(request.place_for(name)))
    except (BotoCoreError, ClientError, ValueError) as error:
        raise FetchError(str(error)) from error
    if not found:
        raise FetchError(f'bucket {bucket} has no object or folder "{prefix}"')


def _name_below(prefix: str, key: str) -> str | None:
    """None for a folder's marker, and for `train2/x` when `train` was asked for."""
    if key.endswith("/"):
        return None
    if key == prefix:
        return PurePosixPath(key).name
    folder = prefix and prefix.removesuffix("/") + "/"
    return key.removeprefix(folder) if key.startswith(folder) else None


def _s3_client(request: Request) -> Any:
    with _extra("s3"):
        import boto3
    session = boto3.Session(request.setting("ACCESS_KEY_ID"), request.setting("SECRET_ACCESS_KEY"))
    region = request.setting("REGION") or session.region_name or "us-east-1"
    place = {"endpoint_url": request.setting("ENDPOINT"), "region_name": region}
    if role := request.setting("ROLE_ARN"):
        granted = session.client("sts", **place).assume_role(RoleArn=role, RoleSessionName="trainshed")["Credentials"]
        session = boto3.Session(granted["AccessKeyId"], granted["SecretAccessKey"], granted["SessionToken"])
    return session.client("s3", **place)


def _from_disk(request: Request, location: str) -> None:
    source = Path(unquote(location))
    if not source.is_absolute():
        raise FetchError("the path must be absolute, as in file:///data/images")
    if not source.is_dir():
        shutil.copyfile(source, request.place_for(source.name))
        return

    def left_out(folder: str, names: list[str]) -> list[str]:
        return [name for name in names if not request.wants(str(Path(folder, name).relative_to(source)))]

    shutil.copytree(source, request.target, ignore=left_out, dirs_exist_ok=True)


@contextmanager
def _extra(name: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        install = f"{sys.executable} -m pip install 'trainshed[{name}]'"
        raise FetchError(f"{error.name} is not installed where the server runs; run {install}") from error
