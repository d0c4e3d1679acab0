"""What `serve` was last told. A server that a client command starts uses the same."""

from pathlib import Path

import msgspec

from trainshed.api.objects import Json
from trainshed.files import replace_file
from trainshed.home import HomeError

RETENTION = 30 * 86_400


class Settings(msgspec.Struct, frozen=True):
    gpus: int | None = None
    cpus: int | None = None
    port: int = 0
    configuration: Json | None = None
    """Kueue's Configuration itself: the file that it came from may be gone by the next start."""
    last_port: int = 0
    """Tried first when any port will do, so that kubeconfigs stay good."""
    system: bool = False
    admin_group: str | None = None
    retention: float = RETENTION
    """Seconds for which a finished job is kept, with its logs. Zero keeps it for ever."""

    @classmethod
    def load(cls, home: Path) -> Settings:
        path = home / "settings.json"
        try:
            return msgspec.json.decode(path.read_bytes(), type=cls)
        except FileNotFoundError:
            return cls()
        except msgspec.DecodeError as error:
            raise HomeError(f"{path} is damaged ({error}); remove it and run `trainshed serve`") from error

    def save(self, home: Path) -> None:
        replace_file(home / "settings.json", msgspec.json.encode(self))
