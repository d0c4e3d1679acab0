"""Reading a map of replica specs and its run policy."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from trainshed.api import keys
from trainshed.api.objects import Json, annotations_of, dig, name_of
from trainshed.jobs.containers import named, with_default_env, with_env, with_port
from trainshed.jobs.findings import Findings, staffed
from trainshed.jobs.gang import DEFAULT_RETRIES, Gang, Goal, Policy, Role
from trainshed.jobs.legacy.operator import Operator
from trainshed.jobs.roster import Member, Roster

# Linux starts no process with a variable over 128 KiB. One is left for what surrounds the list.
_MAX_LISTING = 127 * 1024


@dataclass(frozen=True, kw_only=True)
class Layout:
    """What one kind allows in its map."""

    field: str
    roles: tuple[str, ...]
    """As written in manifests, in the order of ranks."""
    single: tuple[str, ...] = ()
    """The roles that have at most one pod."""
    restarting: tuple[str, ...] = ()
    """The roles whose `restartPolicy` is OnFailure by default, and not Never."""
    empty: tuple[str, ...] = ()
    """The roles that have no replica by default, and not one."""
    container: str | None = None
    port_name: str = ""
    port: int = 0


class Replicas:
    """A job's roles, under their names in lower case."""

    def __init__(self, job: Json, layout: Layout, findings: Findings) -> None:
        self.job, self.layout, self.findings = job, layout, findings
        self.field = f"spec.{layout.field}"
        self.roles: dict[str, Role] = {}
        self._restarts: dict[str, str] = {}
        self._run_policy: Json = job["spec"].get("runPolicy") or {}
        specs = job["spec"].get(layout.field) or {}
        # The operators take a role's name in any case.
        written = {key.lower(): key for key in specs}
        for key in specs:
            if key.lower() not in map(str.lower, layout.roles):
                findings.refuse(f"{self.field}.{key}", f"is not a role; there are {', '.join(layout.roles)}")
            elif written[key.lower()] != key:
                findings.refuse(f"{self.field}.{key}", f"is the same role as {written[key.lower()]}; keep one")
        for title in layout.roles:
            if key := written.get(title.lower(), ""):
                self._add(title, specs[key], f"{self.field}.{key}")
        findings.settle()

    def _add(self, title: str, spec: Json, field: str) -> None:
        layout, name = self.layout, title.lower()
        count = dig(spec, "replicas", default=0 if title in layout.empty else 1)
        if title in layout.single and count > 1:
            self.findings.refuse(f"{field}.replicas", f"there can be only one {title}; set it to 1")
        containers = dig(spec, "template", "spec", "containers")
        if not containers or (layout.container and not named(containers, layout.container)):
            wanted = f'a container named "{layout.container}"' if layout.container else "a container"
            self.findings.refuse(f"{field}.template.spec.containers", f"needs {wanted}")
        elif count:
            self._restarts[name] = spec.get("restartPolicy") or ("OnFailure" if title in layout.restarting else "Never")
            self.roles[name] = Role(
                name=name,
                count=count,
                min_count=count,
                template=spec["template"],
                count_field=f"{field}.replicas",
                template_field=f"{field}.template",
            )

    def require(self, *titles: str) -> str:
        """The first of these roles that has pods; it raises if none has."""
        for title in titles:
            if title.lower() in self.roles:
                return title.lower()
        self.findings.refuse(self.field, f"needs at least one replica of {' or '.join(titles)}")
        raise self.findings.invalid()

    def ports(self) -> dict[str, int]:
        ports = {}
        for role in self.roles.values():
            container = named(role.template["spec"]["containers"], self.layout.container or "") or {}
            port = named(container.get("ports"), self.layout.port_name)
            ports[role.name] = port["containerPort"] if port else self.layout.port
        return ports

    def note_replaced(self, variables: Collection[str]) -> None:
        for role in self.roles.values():
            for i, container in enumerate(role.template["spec"]["containers"]):
                for name in (v["name"] for v in container.get("env") or () if v["name"] in variables):
                    field = f"{role.template_field}.spec.containers[{i}].env"
                    self.findings.note(field, f"{name} is replaced by the job's own value")

    def check_listing(self, variable: str, roles: list[Role], punctuation: str) -> None:
        """Refuse a job whose pods cannot all be listed in one variable, with that punctuation around each name."""
        entries = ((role.count, f"{name_of(self.job)}-{role.name}-{role.count}{punctuation}") for role in roles)
        if sum(count * len(entry) for count, entry in entries) > _MAX_LISTING:
            self.findings.refuse(
                self.field, f"{variable} would be over Linux's 128 KiB; use fewer pods or a shorter name"
            )

    def operator(self) -> Operator:
        restarts = self._restarts
        # Whoever writes a limit on restarts wants some.
        if dig(self._run_policy, "backoffLimit") is not None or keys.RETRIES in annotations_of(self.job):
            restarts = {role: "OnFailure" if restart == "Never" else restart for role, restart in restarts.items()}
        return Operator(
            name=name_of(self.job),
            kind=self.job["kind"],
            controller=f"{self.job['kind'].lower()}-controller",
            titles={title.lower(): title for title in self.layout.roles},
            restarts=restarts,
        )

    def gang(self, policy: Policy, goal: Goal, operator: Operator | None = None) -> Gang:
        run = self._run_policy
        self._note_unhonoured()
        usual_retries = 0 if set(self._restarts.values()) == {"Never"} else DEFAULT_RETRIES
        return Gang(
            job=self.job,
            roles=staffed(self.roles.values(), self.findings),
            goals=(goal,),
            dialect=operator or self.operator(),
            policy=policy,
            pod_priority_class=dig(run, "schedulingPolicy", "priorityClass") or None,
            suspend=bool(run.get("suspend")),
            retries=dig(run, "backoffLimit", default=usual_retries),
            deadline=run.get("activeDeadlineSeconds"),
            ttl=run.get("ttlSecondsAfterFinished"),
            ttl_deletes_job=True,
        )

    def _note_unhonoured(self) -> None:
        spec = self.job["spec"]
        for field, holder in (("spec.runPolicy", self._run_policy), ("spec", spec)):
            if holder.get("cleanPodPolicy") in ("None", "All"):
                message = "has no effect: when the job ends its pods are stopped, and kept for their logs"
                self.findings.note(f"{field}.cleanPodPolicy", message)
        for key in ("minAvailable", "minResources", "queue", "scheduleTimeoutSeconds"):
            if dig(self._run_policy, "schedulingPolicy", key) is not None:
                message = f"has no effect: the gang starts whole, from the queue in the label {keys.QUEUE_NAME}"
                self.findings.note(f"spec.runPolicy.schedulingPolicy.{key}", message)


def with_variables(spec: Json, variables: Mapping[str, object], layout: Layout, member: Member, roster: Roster) -> Json:
    """Give every container the variables, and declare the framework's port where it is the one in use."""
    spec = with_env(with_default_env(spec, {"PYTHONUNBUFFERED": 1}), variables)
    if roster.is_local or not layout.container:
        return spec
    return with_port(spec, {"name": layout.port_name, "containerPort": roster.port(member)}, layout.container)
