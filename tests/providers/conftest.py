import os
import socket

import pytest


@pytest.fixture(autouse=True)
def only_loopback(monkeypatch, tmp_path):
    """No SDK finds a real identity here, or reaches anything but this machine."""
    for name in [name for name in os.environ if name.upper().startswith(("AWS_", "GOOGLE_", "HTTP", "ALL_PROXY"))]:
        monkeypatch.delenv(name)
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "GOOGLE_APPLICATION_CREDENTIALS"):
        monkeypatch.setenv(name, str(tmp_path / "absent"))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    resolve, strays = socket.getaddrinfo, []

    def guarded(host, *arguments, **options):
        if host != "127.0.0.1":
            strays.append(host)
            raise OSError(f"a test may not reach {host}")
        return resolve(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", guarded)
    yield
    assert not strays
