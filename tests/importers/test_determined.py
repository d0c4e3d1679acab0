import json
from base64 import b64decode

import pytest
import yaml
from moto.ec2.models.instance_types import INSTANCE_TYPES

from tests.importers.command import DETERMINED, corpus_text, refusal, run
from trainshed.importers.determined import machines

AWS = {"type": "aws", "region": "us-west-2", "image_id": "ami-1", "ssh_key_name": "lab"}


def imported(name, *options):
    return run("determined", corpus_text(f"determined/{name}.yaml"), *options)


def pool(**fields):
    return {"resource_pools": [{"pool_name": "default", **fields}]}


def decoded(secret):
    return {key: b64decode(value).decode() for key, value in secret["data"].items()}


def test_pools_inherit_the_scheduler_and_lay_their_defaults_over_the_top_level():
    output = imported("own-new-aws-pools")
    aux, train, fixed = (output.spec("ResourcePool", name) for name in ("aux", "train", "on-prem"))

    assert (aux["defaultFor"], train["defaultFor"]) == (["Aux"], ["Compute"])
    assert train["scheduler"] == {"type": "Priority", "preemption": True, "defaultPriority": "determined-42"}
    assert output.all("WorkloadPriorityClass")["determined-42"]["value"] == 58
    assert fixed["scheduler"] == {"type": "FairShare"}
    assert train["taskDefaults"] == {
        "env": [{"name": "NCCL_DEBUG", "value": "INFO"}],
        "sharedMemory": "16Gi",
        "grace": "5m",
    }
    assert aux["taskDefaults"] == {
        "env": [{"name": "NCCL_DEBUG", "value": "WARN"}],
        "sharedMemory": "4Gi",
        "grace": "1h",
    }
    growth = train["provisioner"]
    assert (growth["spot"], growth["maxInstances"], growth["idleTimeout"]) == (True, 16, "5m")
    assert growth["nodeShape"]["resources"]["nvidia.com/gpu"] == "8"
    assert "nvidia.com/gpu" not in aux["provisioner"]["nodeShape"]["resources"]
    for field in (
        "[1].provider.launch_error_retries",
        "[1].provider.image_id",
        "[2].scheduler.allow_heterogeneous_fits",
    ):
        assert f"resource_pools{field}: " in output.said


def test_older_key_names_and_round_robin_are_read():
    output = imported("own-new-0.14-round-robin", "--gpus", 6, "--gpus", "tools=2")
    tools, lab = (output.spec("ResourcePool", name) for name in ("tools", "lab"))

    assert (tools["scheduler"]["type"], tools["placement"]["fittingPolicy"]) == ("RoundRobin", "Worst")
    assert (tools["maxAuxPerNode"], tools["defaultFor"], tools["gpus"]) == (30, ["Aux"], [6, 7])
    assert (lab["maxAuxPerNode"], lab["defaultFor"], lab["gpus"]) == (0, ["Compute"], [0, 1, 2, 3, 4, 5])


def test_the_old_format_keeps_its_preemption_and_is_spoken_of_in_its_own_words():
    output = imported("own-old-gcp-priority")
    spec = output.spec("ResourcePool", "default")

    assert spec["scheduler"] == {"type": "Priority", "preemption": True, "defaultPriority": "determined-50"}
    assert (spec["provisioner"]["spot"], spec["provisioner"]["gcp"]["gpuType"]) == (True, "nvidia-tesla-v100")
    assert "provisioner.master_url: is not carried over" in output.said
    assert "resource_pools" not in output.said


@pytest.mark.parametrize("name", DETERMINED)
def test_a_migrated_file_imports_as_the_original_does_and_needs_no_more_migration(name):
    migrated = imported(name, "--migrate")

    assert not migrated.objects[0].keys() & {"scheduler", "provisioner", "stages"}
    assert run("determined", migrated.text).objects == imported(name).objects
    assert run("determined", migrated.text, "--migrate").text == migrated.text


def test_the_old_kubernetes_form_migrates_without_a_scheduler():
    backend = {"type": "kubernetes", "namespace": "det", "max_slots_per_pod": 4}
    old = {"scheduler": {"fit": "best", "resource_provider": backend}, "__internal": {"preemption_timeout": "2m"}}
    output = run("determined", old, "--migrate")

    assert output.objects == [
        {
            "resource_manager": {"type": "kubernetes", "default_namespace": "det", "max_slots_per_pod": 4},
            "task_container_defaults": {"preemption_timeout": 120},
        }
    ]
    assert "scheduler.fit: is dropped" in output.said


def test_of_two_names_for_one_setting_the_one_that_determined_prefers_wins():
    manager = {"type": "agent", "default_gpu_resource_pool": "old", "default_compute_resource_pool": "default"}
    output = run(
        "determined",
        pool(max_cpu_containers_per_agent=3, max_aux_containers_per_agent=9) | {"resource_manager": manager},
    )

    spec = output.spec("ResourcePool", "default")
    assert (spec["maxAuxPerNode"], spec["defaultFor"]) == (3, ["Compute", "Aux"])
    assert "default_gpu_resource_pool: is dropped" in output.said


def test_what_determined_overlooks_is_named():
    assert "resource_pools[1].max_slots: unknown field" in imported("multi-resource-pools.devcluster").said
    said = run("determined", {"resource_pools": [{"pool_name": "a"}]}).said
    assert 'default_compute_resource_pool: there is no pool "default"' in said
    assert "meant fair_share before 0.33" in said


def test_pool_names_are_made_valid_and_stay_distinct():
    written = ["A100_spot", "a100.spot", "a100-spot", "trainshed"]
    names = run("determined", {"resource_pools": [{"pool_name": name} for name in written]}).all("ResourcePool")

    assert [name.rsplit("-", 1)[0] for name in names] == ["a100-spot", "a100-spot", "a100", "trainshed"]
    assert len(names) == 4


def test_mounts_merge_by_path_and_capabilities_add_up():
    def layer(source, capability):
        return {"bind_mounts": [{"host_path": source, "container_path": "data"}], "add_capabilities": [capability]}

    top = layer("/nfs", "IPC_LOCK") | {"work_dir": "/job", "image": {"cpu": "small", "gpu": "large"}}
    output = run(
        "determined", pool(task_container_defaults=layer("/ssd", "CAP_SYS_NICE")) | {"task_container_defaults": top}
    )

    tasks = output.spec("ResourcePool", "default")["taskDefaults"]
    assert [
        (v["hostPath"]["path"], m["mountPath"]) for v, m in zip(tasks["volumes"], tasks["volumeMounts"], strict=True)
    ] == [("/ssd", "/job/data")]
    assert (tasks["image"], tasks["securityContext"]) == ("large", {"capabilities": {"add": ["IPC_LOCK", "SYS_NICE"]}})
    assert "task_container_defaults.image: is not carried over for cpu" in output.said


def test_secrets_come_out_only_inside_secrets():
    tasks = {
        "registry_auth": {"username": "ada", "password": "hunter2-pull", "serveraddress": "registry.example.com"},
        "environment_variables": ["WANDB_API_KEY=hunter2-key", "DB=postgres://ada:hunter2-url@db", "LANG=C"],
        "startup_hook": "login hunter2-hook",
    }
    config = pool(provider=AWS | {"startup_script": "join hunter2-script"})
    config |= {"task_container_defaults": tasks, "db": {"password": "hunter2-db"}}
    output = run("determined", config, "-n", "vision")

    secrets = output.all("Secret")
    assert "hunter2" not in output.said + yaml.safe_dump([obj for obj in output.objects if obj["kind"] != "Secret"])
    assert decoded(secrets["default-startup"]) == {"startup.sh": "#!/bin/bash\njoin hunter2-script"}
    assert set(decoded(secrets["default-env"])) == {"WANDB_API_KEY", "DB"}
    pull = json.loads(decoded(secrets["default-registry"])[".dockerconfigjson"])
    assert b64decode(pull["auths"]["registry.example.com"]["auth"]) == b"ada:hunter2-pull"
    assert list(output.all("Namespace")) == ["trainshed-system", "vision"]
    assert run("determined", config, "--migrate").objects == [config]


@pytest.mark.parametrize(
    "text",
    [
        "db: {password: *hunter2 }",
        "db: {password: !hunter2 }",
        "task_container_defaults: password=hunter2",
        "task_container_defaults: {registry_auth: 'ada:hunter2'}",
        "task_container_defaults: {environment_variables: TOKEN=hunter2}",
        "task_container_defaults: {environment_variables: [hunter2, {TOKEN: hunter2}]}",
        "provisioner: {provider: aws, startup_script: [hunter2]}",
        "resource_pools: [password=hunter2]",
    ],
)
def test_no_refusal_quotes_a_secret(text):
    assert "hunter2" not in refusal("determined", text)


@pytest.mark.parametrize("old", ["scheduler", "provisioner"])
@pytest.mark.parametrize("new", ["resource_manager", "resource_pools"])
def test_a_mix_of_formats_is_refused(old, new):
    for options in ((), ("--migrate",)):
        assert f"{old}: is of the old format, and {new} of the new" in refusal(
            "determined", {old: {}, new: None}, *options
        )


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"resource_pool": []}, 'resource_pool: unknown field; did you mean "resource_pools"'),
        ({"resource_pools": []}, "resource_pools: is empty"),
        ({"resource_pools": [{"pool_name": "a"}] * 2}, 'resource_pools[1].pool_name: "a" is already listed'),
        ({"resource_manager": {"scheduler": {}}}, "resource_manager.type: must be agent"),
        (pool(scheduler={"preemption": True}), "scheduler.preemption: is only for the priority scheduler"),
        (pool(scheduler={"type": "priority", "default_priority": 100}), "default_priority: must be at most 99"),
        (pool(provider=AWS | {"min_instances": 6}), "provider.min_instances: is above max_instances; use at most 5"),
        (pool(provider=AWS | {"instance_type": "z9.huge"}), "provider.instance_slots: is required with z9.huge"),
        (pool(provider=AWS | {"max_idle_agent_period": "20"}), "max_idle_agent_period: '20' has no unit"),
        (pool(provider=AWS | {"zone": "a"}), "provider.zone: unknown field"),
        ({"scheduler": {"fit": "tight"}}, 'scheduler.fit: must be best or worst, not "tight"'),
        ({"scheduler": "priority"}, "scheduler: must be a mapping"),
        ({"provisioner": {"provider": "azure"}}, "provisioner.provider: must be aws or gcp"),
    ],
)
def test_bad_input_is_refused_with_its_field(config, expected):
    for options in ((), ("--migrate",)):
        assert expected in refusal("determined", config, *options)


def test_gpus_for_a_pool_that_is_not_fixed_are_refused():
    assert "only fixed pools: default" in refusal("determined", pool(), "--gpus", "spot=2")


def test_machine_sizes_agree_with_ec2s_catalogue():
    known = {name: machine for name in INSTANCE_TYPES if (machine := machines.ec2(name))}

    assert len(known) > 100
    for name, machine in known.items():
        real = INSTANCE_TYPES[name]
        gpus = sum(gpu["Count"] for gpu in real.get("GpuInfo", {}).get("Gpus", ()))
        assert (machine.cpus, machine.gpus) == (real["VCpuInfo"]["DefaultVCpus"], gpus), name
        assert machine.gib == pytest.approx(real["MemoryInfo"]["SizeInMiB"] / 1024, rel=0.02), name
