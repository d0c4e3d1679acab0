"""A pod's volumes, as folders of this machine and the mounts that put them where its containers expect them."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from trainshed.api.kinds import CONFIG_MAP, SECRET, VOLUME_CLAIM, Kind
from trainshed.api.objects import Json, namespace_of
from trainshed.node.environment import Belongings, contents, expand, missing, value_from
from trainshed.node.folders import Folders
from trainshed.node.plan import CannotStart, Entry, File, Folder, HostPath, Mount

SHARED_MEMORY = "/dev/shm"
_PROJECTED = ("configMap", "secret", "downwardAPI", "projected")
SOURCES = ("emptyDir", "ephemeral", "hostPath", "persistentVolumeClaim", *_PROJECTED)


def wanted_mounts(spec: Json, container: Json) -> Iterator[tuple[str, Json, Json]]:
    """The path, the mount and its volume, for each that takes a mount here."""
    for mount in container.get("volumeMounts") or ():
        volume = next(volume for volume in spec["volumes"] if volume["name"] == mount["name"])
        path = os.path.normpath("/" + mount["mountPath"].lstrip("/"))
        # Manifests do this to get past a container's 64 MB. The machine's own is large, and NCCL can share it.
        if not (path == SHARED_MEMORY and "emptyDir" in volume):
            yield path, mount, volume


class Volumes:
    def __init__(
        self, belongings: Belongings, folders: Folders, pod: Json, entries: dict[Path, Entry], claims: set[Path]
    ) -> None:
        """What has to be on disk for the mounts is added to `entries` and `claims`."""
        self._belongings, self._folders, self._pod, self._entries = belongings, folders, pod, entries
        self._claims = claims

    def mounts(self, container: Json, variables: Mapping[str, str]) -> list[Mount]:
        """Raises CannotStart."""
        mounts = []
        for path, mount, volume in wanted_mounts(self._pod["spec"], container):
            source = self._source(volume, container)
            if inner := mount.get("subPath") or expand(mount.get("subPathExpr") or "", variables):
                if inner.startswith("/") or ".." in inner.split("/"):
                    raise CannotStart(f'the subPathExpr of {path} gives "{inner}", which is outside the volume')
                source /= inner
                self._entries.setdefault(source, Folder())
            fixed = any(kind in volume for kind in _PROJECTED) or volume.get("persistentVolumeClaim", {}).get(
                "readOnly"
            )
            mounts.append(Mount(source, Path(path), bool(fixed or mount.get("readOnly")), "hostPath" in volume))
        return mounts

    def _source(self, volume: Json, container: Json) -> Path:
        if host := volume.get("hostPath"):
            self._entries[path := Path("/", host["path"])] = HostPath(host.get("type") or "")
            return path
        folder = Path(self._folders.volumes(self._pod), volume["name"])
        if reference := volume.get("persistentVolumeClaim"):
            claim = self._belongings.get(VOLUME_CLAIM, reference["claimName"], namespace_of(self._pod))
            if claim is None:
                raise missing(VOLUME_CLAIM, reference["claimName"], self._pod)
            self._claims.add(self._folders.claim(claim))
            return self._folders.claim(claim)
        self._entries[folder] = Folder()
        if kind := next((kind for kind in _PROJECTED if kind in volume), None):
            usual = volume[kind].get("defaultMode", 0o644)
            for source in volume[kind].get("sources") or () if kind == "projected" else [volume]:
                for item, content in self._files(source, container):
                    self._entries[folder / item["path"]] = File(content, item.get("mode", usual))
        return folder

    def _files(self, source: Json, container: Json) -> Iterator[tuple[Json, bytes]]:
        if reference := source.get("configMap"):
            yield from self._items(CONFIG_MAP, reference["name"], reference)
        if reference := source.get("secret"):
            yield from self._items(SECRET, reference.get("secretName") or reference["name"], reference)
        for item in source.get("downwardAPI", {}).get("items") or ():
            yield item, os.fsencode(value_from(self._belongings, self._pod, container, item) or "")

    def _items(self, kind: Kind, name: str, reference: Json) -> Iterator[tuple[Json, bytes]]:
        optional = reference.get("optional", False)
        data = contents(self._belongings, kind, self._pod, name, optional=optional)
        for item in reference.get("items") or [{"key": key, "path": key} for key in data]:
            if item["key"] in data:
                yield item, data[item["key"]]
            elif not optional:
                raise CannotStart(f'{kind.name} "{name}" has no key {item["key"]}')
