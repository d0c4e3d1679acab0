"""Kueue's `Configuration` file, of either version: the settings that hold for the whole scheduler."""

from typing import Annotated, Any, Literal

from msgspec import Meta, field

from trainshed.api import duration
from trainshed.api.errors import Cause, Invalid
from trainshed.api.model import Faults, Model, refused
from trainshed.api.models.meta import Count, Duration
from trainshed.api.objects import Json
from trainshed.api.validation import validate

Strategy = Literal["LessThanOrEqualToFinalShare", "LessThanInitialShare"]
_BOTH_STRATEGIES: list[Strategy] = ["LessThanOrEqualToFinalShare", "LessThanInitialShare"]
_V1BETA1, _V1BETA2 = "config.kueue.x-k8s.io/v1beta1", "config.kueue.x-k8s.io/v1beta2"

# These set up Kueue's own process and integrations, and have no bearing on who gets quota.
_IGNORED = (
    *("clientConnection", "controller", "featureGates", "health", "integrations", "internalCertManagement"),
    *("leaderElection", "manageJobsWithoutQueueName", "managedJobsNamespaceSelector", "metadata", "metrics"),
    *("multiKueue", "namespace", "objectRetentionPolicies", "pprofBindAddress", "queueVisibility", "tls"),
    *("visibilityServer", "webhook"),
)


class FairSharing(Model):
    preemption_strategies: list[Strategy] = field(default_factory=_BOTH_STRATEGIES.copy)

    def faults(self) -> Faults:
        if self.preemption_strategies not in (_BOTH_STRATEGIES, _BOTH_STRATEGIES[:1], _BOTH_STRATEGIES[1:]):
            yield Cause("preemptionStrategies", f"must be [{', '.join(_BOTH_STRATEGIES)}], or one of the two alone")


class AdmissionFairSharing(Model):
    usage_half_life_time: Duration = "0"
    """With 0, only the latest sample counts."""
    usage_sampling_interval: Duration = "5m"
    resource_weights: dict[str, Annotated[float, Meta(ge=0, le=1e18)]] = field(default_factory=dict)
    """A resource that is not listed weighs 1."""

    @property
    def half_life_seconds(self) -> float:
        return duration.parse(self.usage_half_life_time)

    @property
    def sampling_interval_seconds(self) -> float:
        return duration.parse(self.usage_sampling_interval)


class RequeuingStrategy(Model):
    timestamp: Literal["Eviction", "Creation"] = "Eviction"
    backoff_limit_count: Count | None = None
    backoff_base_seconds: Count = 60
    backoff_max_seconds: Count = 3600


class WaitForPodsReady(Model):
    timeout: Duration = "30m"
    recovery_timeout: Duration | None = None
    block_admission: bool = False
    requeuing_strategy: RequeuingStrategy = field(default_factory=RequeuingStrategy)

    @property
    def timeout_seconds(self) -> float:
        return duration.parse(self.timeout)

    @property
    def recovery_timeout_seconds(self) -> float:
        return duration.parse(self.recovery_timeout or self.timeout)


class Departures(Model):
    """Where Trainshed decides otherwise than Kueue. With both off, it does not."""

    least_loss_victims: bool = True
    reservations: bool = True
    reserve_after: Duration = "30m"

    @property
    def reserve_after_seconds(self) -> float:
        return duration.parse(self.reserve_after)


class Configuration(Model):
    """A section that is None is switched off."""

    fair_sharing: FairSharing | None = None
    admission_fair_sharing: AdmissionFairSharing | None = None
    wait_for_pods_ready: WaitForPodsReady | None = None
    trainshed: Departures = field(default_factory=Departures)
    resources: Annotated[
        Any, refused("excluding and transforming resources is not supported; remove it, and give each resource a quota")
    ] = None


def load(doc: Json) -> tuple[Configuration, list[str]]:
    """The settings, and a warning for each part of the file that has no effect."""
    if doc.get("kind") != "Configuration" or doc.get("apiVersion") not in (_V1BETA1, _V1BETA2):
        raise _invalid(Cause("kind", f'the file must have "kind: Configuration" and "apiVersion: {_V1BETA2}"'))
    warnings = [f"{key} is ignored: it sets up Kueue's own process" for key in doc if key in _IGNORED]
    settings = {key: value for key, value in doc.items() if key not in ("apiVersion", "kind", *_IGNORED)}
    is_old = doc["apiVersion"] == _V1BETA1
    for key, old_defaults in (("fairSharing", {}), ("waitForPodsReady", {"blockAdmission": True})):
        if not isinstance(settings.get(key), dict):
            continue
        # v1beta1 has a switch in each of these sections. In v1beta2, a section is on if it is there.
        section = settings[key] = (old_defaults if is_old else {}) | settings[key]
        enabled = section.pop("enable", not is_old)
        if not isinstance(enabled, bool):
            raise _invalid(Cause(f"{key}.enable", "must be true or false, with no quotes"))
        if not enabled:
            del settings[key]
            warnings.append(f"{key} is ignored: {key}.enable is not true")
    found = validate(Configuration, settings)
    if found.value is None or found.unknown or found.faults:
        raise _invalid(*found.unknown, *found.faults)
    if found.value.admission_fair_sharing and not found.value.admission_fair_sharing.sampling_interval_seconds:
        raise _invalid(Cause("admissionFairSharing.usageSamplingInterval", "must be above 0, as in 5m"))
    if found.value.wait_for_pods_ready and not found.value.wait_for_pods_ready.timeout_seconds:
        raise _invalid(Cause("waitForPodsReady.timeout", "must be above 0, as in 30m"))
    return found.value, warnings


def _invalid(*causes: Cause) -> Invalid:
    return Invalid("Configuration", "kueue", causes)
