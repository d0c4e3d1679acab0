"""Where a cluster's API server is, and how to prove who we are to it."""

import os
import ssl
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml
from kubernetes.client import Configuration
from kubernetes.config import ConfigException, incluster_config, kube_config

REREAD = 60.0
"""Seconds for which a token with no known expiry is used. Token files are rotated in place."""
EARLY = 30.0
"""Seconds before its expiry at which a plugin's credential is renewed."""


class CredentialsError(Exception):
    """The message names the cause and the fix."""


class Credentials:
    """Read `ssl` after calling `headers()`: a plugin may renew a client certificate as well as a token."""

    server: str
    server_name: str | None
    """The name to expect in the server's certificate, where it is not the URL's."""
    ssl: ssl.SSLContext

    def __init__(self, source: str, namespace: str, read: Callable[[Any], float]) -> None:
        """`read` fills in the library's Configuration, and returns the time until which it is good."""
        self.namespace, self._source, self._read = namespace, source, read
        self._trust: object = None
        self.refresh()

    @property
    def is_stale(self) -> bool:
        return time.time() >= self._good_until

    def headers(self) -> dict[str, str]:
        """Blocks while a plugin runs, if the credentials are stale."""
        if self.is_stale:
            self.refresh()
        return {"Authorization": self._token} if self._token else {}

    def refresh(self) -> None:
        """Read everything again, as is due after a 401."""
        settings = Configuration()
        try:
            good_until = self._read(settings)
            files = (settings.ssl_ca_cert, settings.cert_file, settings.key_file)
            trust = (settings.verify_ssl, *(file and Path(file).read_bytes() for file in files))
            if trust != self._trust:  # A new context would end the reuse of connections.
                self.ssl, self._trust = _context(settings), trust
        except (ConfigException, OSError, ValueError) as error:
            raise CredentialsError(f"cannot use {self._source}: {error}") from error
        self.server, self.server_name = settings.host, settings.tls_server_name
        self._token: str = next(iter(settings.api_key.values()), "").strip()
        self._good_until = good_until


def load(kubeconfig: str | None, context: str | None = None) -> Credentials:
    """A context with no file is looked up where kubectl would look. With neither, no cluster has been chosen."""
    if not kubeconfig and not context:
        raise CredentialsError("no cluster was named; give --kubeconfig FILE or --context NAME")
    paths = kubeconfig or os.environ.get("KUBECONFIG") or "~/.kube/config"

    def read(settings: Any) -> float:
        loader = _loader(paths, context)
        loader.load_and_set(settings)
        plugin = loader._user and "exec" in loader._user
        if plugin and not settings.api_key and not settings.cert_file:
            # The library logs why, and would then go on with no credentials at all.
            raise ConfigException(f"its plugin {loader._user['exec']['command']} gave no credentials")
        if expiry := getattr(loader, "expiry", None):
            return float(expiry.timestamp()) - EARLY
        return float("inf") if plugin else time.time() + REREAD

    namespace = _loader(paths, context).current_context["context"].get("namespace") or "default"
    return Credentials(f"the kubeconfig {paths}", namespace, read)


def in_cluster() -> Credentials:
    """Those of the pod's service account."""

    def read(settings: Any) -> float:
        incluster_config.load_incluster_config(settings)
        return time.time() + REREAD

    try:
        namespace = Path(incluster_config.SERVICE_TOKEN_FILENAME).with_name("namespace").read_text()
    except OSError as error:
        raise CredentialsError("this is not a pod with a service account; give --kubeconfig FILE instead") from error
    return Credentials("the pod's service account", namespace, read)


def _loader(paths: str, context: str | None) -> Any:
    try:
        merged = kube_config.KubeConfigMerger(paths).config
        if merged is None:
            raise CredentialsError(f"there is no kubeconfig at {paths}; give the path of one to --kubeconfig")
        return kube_config.KubeConfigLoader(merged, active_context=context, config_base_path=None)
    except (ConfigException, OSError, yaml.YAMLError) as error:
        raise CredentialsError(f"cannot use the kubeconfig {paths}: {error}") from error
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise CredentialsError(f"{paths} is not a kubeconfig; give the file that kubectl uses") from error


def _context(settings: Any) -> ssl.SSLContext:
    context = ssl.create_default_context(cafile=settings.ssl_ca_cert)
    # The authorities of many clusters lack extensions that Python 3.13 began to demand.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    if not settings.verify_ssl:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    if settings.cert_file:
        context.load_cert_chain(settings.cert_file, settings.key_file)
    return context
