"""The ConfigMap in which the operator tells the commands how it is set up."""

import logging

import msgspec

from trainshed.api import keys
from trainshed.api.configuration import Configuration
from trainshed.api.kinds import CONFIG_MAP
from trainshed.api.objects import Json, dig
from trainshed.cluster.interface import Cluster, Key

log = logging.getLogger(__name__)

KEY = Key(CONFIG_MAP, keys.SYSTEM_NAMESPACE, keys.INFO)


def data(configuration: Configuration, *, checkpoints: bool) -> Json:
    return {"checkpoints": str(checkpoints).lower(), "configuration": msgspec.json.encode(configuration).decode()}


def lacks_checkpoints(cluster: Cluster) -> bool:
    return _published(cluster, "checkpoints") == "false"


def configuration(cluster: Cluster) -> Configuration:
    try:
        return msgspec.json.decode(_published(cluster, "configuration") or "{}", type=Configuration)
    except msgspec.DecodeError as error:
        log.warning(
            "the operator's --config is left out of account: %s; use the operator's version of Trainshed", error
        )
        return Configuration()


def _published(cluster: Cluster, name: str) -> str:
    """Empty until an operator has led."""
    return str(dig(cluster.get(KEY.kind, KEY.name, KEY.namespace) or {}, "data", name, default=""))
