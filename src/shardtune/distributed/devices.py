"""Whether a launch is meant for GPUs, and why torch cannot use them. Left alone, torch falls back to the CPU."""

import os
import re
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from shardtune.errors import UserError

HOW_TO_MEAN_THE_CPU = (
    "If the CPU is meant, set ACCELERATE_USE_CPU=true, or give `accelerate launch` --config_file launch/cpu.yaml "
    "(or --cpu for one process)."
)
_VISIBLE = "CUDA_VISIBLE_DEVICES"
_SLURM_LISTS = ("SLURM_STEP_GPUS", "SLURM_JOB_GPUS")  # of devices, so 0 is one
_SLURM_COUNTS = ("SLURM_GPUS_ON_NODE", "SLURM_GPUS_PER_NODE", "SLURM_GPUS_PER_TASK", "SLURM_GPUS")
_OLDEST_DRIVER = {12: 525, 13: 580}  # for each major version of CUDA, from NVIDIA's "Minor Version Compatibility"


@dataclass(frozen=True)
class LaunchDevices:
    """What `accelerate launch` was told, by its flags or its file."""

    gpu_ids: str | None = None
    multi_gpu: bool = False


@dataclass(frozen=True)
class Machine:
    """What torch and the driver say of this machine."""

    torch_version: str
    cuda: str | None  # that torch was built for. None for a CPU or ROCm build.
    is_rocm: bool = False
    driver: str | None = None  # None where nvidia-smi lists no GPU
    visible: str | None = None  # CUDA_VISIBLE_DEVICES
    usable: int = 0  # the GPUs that torch sees
    architectures: Sequence[str] = ()  # that torch has kernels for, such as sm_80
    gpu_name: str = ""
    capability: tuple[int, int] | None = None  # of this rank's GPU


def check_gpus(environ: Mapping[str, str], launch: LaunchDevices) -> None:
    """Refuse a run that would fall back to the CPU although it was given GPUs, or fail at its first kernel."""
    if means_the_cpu(environ, launch):
        return
    sign = sign_of_gpus(environ, launch)
    if (sign or torch.cuda.is_available()) and (cause := gpu_obstacle(this_machine(environ))):
        asked = f"This run was given GPUs ({sign})" if sign else "This machine has GPUs"
        raise UserError(f"{asked}, but torch cannot use them. {cause}\n{HOW_TO_MEAN_THE_CPU}")


def means_the_cpu(environ: Mapping[str, str], launch: LaunchDevices) -> bool:
    return environ.get("ACCELERATE_USE_CPU", "").lower() in ("true", "1") or launch.gpu_ids == "-1"


def sign_of_gpus(environ: Mapping[str, str], launch: LaunchDevices) -> str | None:
    """What shows that GPUs were allocated or asked for, if anything does."""
    for name in _SLURM_LISTS:
        if names_devices(environ.get(name, "")):
            return f"{name} is {environ[name]}"
    for name in _SLURM_COUNTS:
        if re.search(r"(^|[:,])0*[1-9]\d*(,|$)", environ.get(name, "")):
            return f"{name} is {environ[name]}"
    if launch.multi_gpu:
        return "the launch is multi_gpu"
    if launch.gpu_ids == "all" or names_devices(launch.gpu_ids or ""):
        return f"the launch has gpu_ids {launch.gpu_ids}"
    return f"{_VISIBLE} is {environ[_VISIBLE]}" if names_devices(environ.get(_VISIBLE, "")) else None


def names_devices(text: str) -> bool:
    """CUDA reads its list up to the first entry that is no device, such as -1 or SLURM's NoDevFiles."""
    return re.match(r"\s*(\d|GPU-|MIG-)", text) is not None


def this_machine(environ: Mapping[str, str] = os.environ, with_driver: bool = False) -> Machine:
    """Where torch sees a GPU, the driver is asked only `with_driver`: nvidia-smi takes seconds on a busy node."""
    usable = torch.cuda.device_count() if torch.cuda.is_available() else 0
    driver = driver_version() if with_driver or not usable else None
    known = str(torch.__version__), torch.version.cuda, bool(torch.version.hip), driver, environ.get(_VISIBLE)
    if not usable:
        return Machine(*known)
    gpu = torch.cuda.get_device_properties(int(environ.get("LOCAL_RANK", 0)) % usable)
    return Machine(*known, usable, torch.cuda.get_arch_list(), gpu.name, (gpu.major, gpu.minor))


def driver_version() -> str | None:
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        listed = subprocess.run(command, capture_output=True, text=True, timeout=60, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return None
    return found[0] if (found := re.search(r"^\d+\.[\d.]+", listed, re.MULTILINE)) else None


def gpu_obstacle(machine: Machine) -> str | None:
    """Why torch cannot train on the machine's GPUs, and the way out. None if it can."""
    build = f"torch {machine.torch_version}"
    if machine.usable:
        if not (machine.cuda and machine.capability and machine.architectures):
            return None
        if any(_runs_on(architecture, machine.capability) for architecture in machine.architectures):
            return None
        major, minor = machine.capability
        return (
            f"{build} has no kernels for the {machine.gpu_name} (sm_{major}{minor}), only for "
            f"{', '.join(machine.architectures)}. {_install(machine, 'cu126' if major < 10 else 'cu130')}"
        )
    if not (machine.cuda or machine.is_rocm):
        is_old = machine.driver and _major(machine.driver) < _OLDEST_DRIVER[13]
        return f"{build} is a CPU build. {_install(machine, 'cu126' if is_old else 'cu130')}"
    if machine.visible is not None and not names_devices(machine.visible):
        return f"{_VISIBLE} is {machine.visible!r}, which hides them all. Unset it, or name the GPUs in it."
    if not (machine.cuda and machine.driver):
        return (
            "Neither torch nor nvidia-smi finds a GPU here. Check that this is a node with GPUs, that its driver is "
            "loaded, and that a container was started with them."
        )
    if _major(machine.driver) < (oldest := _OLDEST_DRIVER.get(_major(machine.cuda), 0)):
        can_go_back = _major(machine.driver) >= _OLDEST_DRIVER[12]
        return (
            f"{build} is built for CUDA {machine.cuda}, which needs driver {oldest} or later, and this machine has "
            f"{machine.driver}. " + (_install(machine, "cu126") if can_go_back else "Have the driver updated.")
        )
    hidden = f"that the GPUs in {_VISIBLE} ({machine.visible}) exist, and " if machine.visible else ""
    return (
        f"nvidia-smi finds GPUs with driver {machine.driver}, and {build} finds none. Check {hidden}what this says: "
        'python -c "import torch; torch.cuda.init()"'
    )


def _runs_on(architecture: str, capability: tuple[int, int]) -> bool:
    """Machine code (sm_) runs on later GPUs of its major version, and PTX (compute_) on all later ones."""
    if not (found := re.fullmatch(r"(sm|compute)_(\d+)(\d)[a-z]?", architecture)):
        return True  # a spelling that we do not know is no reason to refuse
    built = int(found[2]), int(found[3])
    return built <= capability and (found[1] == "compute" or built[0] == capability[0])


def _install(machine: Machine, tag: str) -> str:
    release = machine.torch_version.split("+")[0]
    return (
        f"Install another build: pip install torch=={release}+{tag} --index-url https://download.pytorch.org/whl/{tag}"
    )


def _major(version: str) -> int:
    return int(version.split(".")[0])
