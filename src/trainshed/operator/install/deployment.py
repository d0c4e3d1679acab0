"""The operator's namespace and what runs in it."""

from importlib.metadata import version

from trainshed.api import keys
from trainshed.api.objects import Json
from trainshed.operator.install.documents import LABELS, NAME, document

DEFAULT_IMAGE = f"localhost/trainshed:{version('trainshed')}"
HEALTH_PORT = 8081
REPORT_PORT = 10443
USER = 65532


def namespace() -> Json:
    return document("v1", "Namespace", keys.SYSTEM_NAMESPACE)


def deployment(image: str) -> list[Json]:
    home = keys.SYSTEM_NAMESPACE
    replicas = {
        "replicas": 2,
        "selector": {"matchLabels": LABELS},
        "template": {"metadata": {"labels": LABELS}, "spec": _pod(image)},
    }
    service = {"selector": LABELS, "ports": [{"name": "reports", "port": REPORT_PORT, "targetPort": "reports"}]}
    return [
        # The data is the operator's to write, and applying this again leaves it alone.
        document("v1", "ConfigMap", keys.INFO, home),
        document("v1", "Service", NAME, home, spec=service),
        document("apps/v1", "Deployment", NAME, home, spec=replicas),
    ]


def _pod(image: str) -> Json:
    container = {
        "name": "operator",
        "image": image,
        "command": ["trainshed"],
        "args": ["operator", "--in-cluster"],
        "ports": [{"name": "health", "containerPort": HEALTH_PORT}, {"name": "reports", "containerPort": REPORT_PORT}],
        "startupProbe": _probe("/healthz") | {"periodSeconds": 1, "failureThreshold": 300},
        "livenessProbe": _probe("/healthz") | {"periodSeconds": 20},
        "readinessProbe": _probe("/readyz") | {"periodSeconds": 2},
        # Memory follows the number of pods in the cluster, so any limit would be wrong for some.
        "resources": {"requests": {"cpu": "250m", "memory": "256Mi"}},
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        },
        "volumeMounts": [{"name": "tmp", "mountPath": "/tmp"}],
    }
    apart = {"topologyKey": keys.HOSTNAME, "maxSkew": 1, "whenUnsatisfiable": "ScheduleAnyway"}
    return {
        "serviceAccountName": NAME,
        # Its own Service would give it variables named TRAINSHED_*.
        "enableServiceLinks": False,
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": USER,
            "runAsGroup": USER,
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        "topologySpreadConstraints": [apart | {"labelSelector": {"matchLabels": LABELS}}],
        "containers": [container],
        "volumes": [{"name": "tmp", "emptyDir": {}}],
    }


def _probe(path: str) -> Json:
    return {"httpGet": {"path": path, "port": "health"}, "timeoutSeconds": 5}
