"""Google Compute Engine, on demand and spot."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress

from google.api_core.exceptions import Conflict, NotFound
from google.auth.credentials import Credentials
from google.cloud import compute_v1 as compute
from google.oauth2 import credentials as tokens
from google.oauth2 import service_account

from trainshed.api.models.provisioner import Gcp
from trainshed.providers.interface import MACHINE_TAG, Instance, Order, Owner, Power, ProviderError

REQUEST_TIMEOUT = 30
WAIT_TIMEOUT = 150
"""The API answers a wait within two minutes. An operation that is not done by then is left to the listings."""

_POWER = {
    **dict.fromkeys(("PENDING_STOP", "STOPPING", "SUSPENDING", "DEPROVISIONING"), Power.RECLAIMED),
    **dict.fromkeys(("STOPPED", "SUSPENDED", "TERMINATED"), Power.STOPPED),
}
_ALL_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]


class ComputeEngine:
    def __init__(
        self, settings: Gcp, owner: Owner, credentials: Mapping[str, str] | None, *, spot: bool, gpus: int
    ) -> None:
        self._settings, self._owner, self._spot, self._gpus = settings, owner, spot, gpus
        self._where = {"project": settings.project, "zone": settings.zone}
        identity = None if credentials is None else _identity(credentials)
        options = {"api_endpoint": settings.endpoint}
        self._client = compute.InstancesClient(credentials=identity, client_options=options)
        # The operation that `insert` returns polls Google's own address, whatever the endpoint.
        self._operations = compute.ZoneOperationsClient(credentials=identity, client_options=options)

    def launch(self, order: Order) -> None:
        request = self._where | {"instance_resource": self._instance(order)}
        try:
            begun = self._client.insert_unary(request, timeout=REQUEST_TIMEOUT)
        except Conflict:
            return
        operation = self._operations.wait(self._where | {"operation": begun.name}, timeout=WAIT_TIMEOUT)
        if operation.error.errors:
            raise ProviderError("; ".join(f"{cause.code}: {cause.message}" for cause in operation.error.errors))

    def list(self) -> Iterator[Instance]:
        ours = " ".join(f'(labels.{key} = "{value}")' for key, value in self._owner.tags.items())
        for found in self._client.list(self._where | {"filter": ours}, timeout=REQUEST_TIMEOUT):
            yield Instance(found.name, _POWER.get(found.status, Power.RUNNING), dict(found.labels))

    def end(self, instance: Instance) -> None:
        with suppress(NotFound):
            self._client.delete_unary(self._where | {"instance": instance.id}, timeout=REQUEST_TIMEOUT)

    def _instance(self, order: Order) -> compute.Instance:
        gcp, zone = self._settings, f"zones/{self._settings.zone}"
        labels = (gcp.labels or {}) | self._owner.tags | {MACHINE_TAG: order.machine}
        disk = {"source_image": gcp.boot_disk_source_image, "disk_size_gb": gcp.boot_disk_size, "labels": labels}
        network = {
            "network": gcp.network or (None if gcp.subnetwork else "global/networks/default"),
            "subnetwork": gcp.subnetwork,
            "access_configs": [{"type_": "ONE_TO_ONE_NAT"}] if gcp.external_ip else [],
        }
        scheduling: dict[str, object] = {"automatic_restart": False}
        if self._spot:
            scheduling |= {"provisioning_model": "SPOT", "instance_termination_action": "DELETE"}
        if self._spot or self._gpus:
            scheduling["on_host_maintenance"] = "TERMINATE"  # Neither can be moved while it runs.
        gpus = {"accelerator_type": f"{zone}/acceleratorTypes/{gcp.gpu_type}", "accelerator_count": self._gpus}
        account = {"email": gcp.service_account, "scopes": gcp.scopes or _ALL_SCOPES}
        return compute.Instance(
            name=(gcp.name_prefix or "trainshed-") + order.machine,
            machine_type=f"{zone}/machineTypes/{gcp.machine_type}",
            labels=labels,
            disks=[{"boot": True, "auto_delete": True, "initialize_params": disk}],
            network_interfaces=[network],
            tags={"items": gcp.network_tags or []},
            guest_accelerators=[gpus] if gcp.gpu_type and self._gpus else [],
            scheduling=scheduling,
            service_accounts=[account] if gcp.service_account else [],
            metadata={"items": [{"key": "startup-script", "value": order.script}]},
        )


def _identity(secret: Mapping[str, str]) -> Credentials:
    if "token" in secret:
        return tokens.Credentials(secret["token"].strip())
    if "key.json" not in secret:
        raise ProviderError("the Secret with the credentials must have the key key.json, or else token")
    try:
        key: Credentials = service_account.Credentials.from_service_account_info(json.loads(secret["key.json"]))
    except ValueError as error:
        raise ProviderError(f"key.json is not the key of a service account: {error}") from None
    return key
