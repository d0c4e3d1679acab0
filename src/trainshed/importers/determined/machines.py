"""The sizes of the clouds' machines. Determined counts only GPUs, and a pool's shape needs CPUs and memory too."""

import re
from typing import NamedTuple


class Machine(NamedTuple):
    cpus: int
    gib: float
    gpus: int = 0


_EC2 = {
    "g4dn.metal": Machine(96, 384, 8),
    "p2.xlarge": Machine(4, 61, 1),
    "p2.8xlarge": Machine(32, 488, 8),
    "p2.16xlarge": Machine(64, 732, 16),
    "p3.2xlarge": Machine(8, 61, 1),
    "p3.8xlarge": Machine(32, 244, 4),
    "p3.16xlarge": Machine(64, 488, 8),
    "p3dn.24xlarge": Machine(96, 768, 8),
    "p4d.24xlarge": Machine(96, 1152, 8),
    "p4de.24xlarge": Machine(96, 1152, 8),
    "p5.48xlarge": Machine(192, 2048, 8),
    "c4.8xlarge": Machine(36, 60),
    "t2.medium": Machine(2, 4),
    **{f"t3.{size}": Machine(2, gib) for size, gib in (("nano", 0.5), ("micro", 1), ("small", 2), ("medium", 4))},
}
# In these families a size gives the CPUs, and each CPU comes with this much memory.
_EC2_GIB_PER_CPU = {
    **dict.fromkeys(("t2", "t3", "m4", "m5", "m5d", "m5dn", "m5n", "m5zn", "m6i", "g4dn", "g5", "g6"), 4),
    "c4": 1.875,
    "c5": 2,
    "c5d": 2,
    "c5n": 2.625,
    "g6e": 8,
}
_G_FAMILY_GPUS = {12: 4, 24: 4, 48: 8}

_GCE_GIB_PER_CPU = {
    "n1-standard": 3.75,
    "n1-highmem": 6.5,
    "n1-highcpu": 0.9,
    "n1-megamem": 14.9,
    "n1-ultramem": 24,
    "m2-ultramem": 28,
    **dict.fromkeys(("n2-standard", "c2-standard", "g2-standard"), 4),
}
_GCE_PER_GPU = {"a2-highgpu": Machine(12, 85), "a2-megagpu": Machine(6, 85), "a2-ultragpu": Machine(12, 170)}


def ec2(instance_type: str) -> Machine | None:
    if instance_type in _EC2:
        return _EC2[instance_type]
    match = re.fullmatch(r"(\w+)\.(?:large|(\d{0,3})(x)large)", instance_type)
    if not match or match[1] not in _EC2_GIB_PER_CPU:
        return None
    multiple = int(match[2] or 1)
    cpus = 4 * multiple if match[3] else 2
    return Machine(
        cpus, cpus * _EC2_GIB_PER_CPU[match[1]], _G_FAMILY_GPUS.get(multiple, 1) if match[1][0] == "g" else 0
    )


def gce(machine_type: str) -> Machine | None:
    """Without its GPUs, which are given by themselves."""
    if custom := re.fullmatch(r"(?:\w+-)?custom-(\d{1,4})-(\d{1,8})", machine_type):
        return Machine(int(custom[1]), int(custom[2]) / 1024)
    match = re.fullmatch(r"(.+)-(\d{1,4})g?", machine_type)
    if not match:
        return None
    family, count = match[1], int(match[2])
    if each := _GCE_PER_GPU.get(family):
        return Machine(count * each.cpus, count * each.gib)
    return Machine(count, count * _GCE_GIB_PER_CPU[family]) if family in _GCE_GIB_PER_CPU else None
