"""What every installed object has in common."""

from trainshed.api.objects import Json

NAME = "trainshed"
LABELS = {"app.kubernetes.io/name": NAME}


def document(
    api_version: str, kind: str, name: str, namespace: str = "", labels: Json | None = None, **fields: object
) -> Json:
    metadata = {"name": name} | ({"namespace": namespace} if namespace else {})
    return {
        "apiVersion": api_version,
        "kind": kind,
        "metadata": metadata | {"labels": LABELS | (labels or {})},
    } | fields
