"""The part of a fingerprint that is known before any suite runs."""

import re

from gpubench_ops.errors import JobFailed
from gpubench_ops.host.machine import machine_fingerprint
from gpubench_ops.host.supervisor import Command, Supervisor
from gpubench_ops.records import Environment, Status

# AMD's driver is mostly in user space, so it belongs to the environment.
_SURVEY = """[ -r /etc/os-release ] && . /etc/os-release && echo "os: $PRETTY_NAME"
[ "$1" = hip ] && echo "driver: ROCm $(cat "${ROCM_PATH:-/opt/rocm}/.info/version" || hipconfig --version)"
[ "$1" = vulkan ] && vulkaninfo --summary | sed -n 's/^[[:space:]]*driverInfo *= */driver: /p' | head -n 1
true"""
_SECRET = re.compile("TOKEN|SECRET|PASSWORD|KEY", re.IGNORECASE)


def hide_secrets(variables: dict[str, str]) -> dict[str, str]:
    return {name: "***" if _SECRET.search(name) else value for name, value in variables.items()}


def survey(supervisor: Supervisor, environment: Environment) -> dict[str, str | None]:
    gpu = supervisor.gpu
    variables = sorted(hide_secrets(environment.place.variables).items())
    fields = {
        **machine_fingerprint(),
        **(gpu.fingerprint() if gpu else {}),
        "image": supervisor.launcher.prepare(),
        "variables": " ".join(f"{name}={value}" for name, value in variables) or "none",
    }
    user_space = "" if gpu and gpu.identity.vendor == "nvidia" else environment.backend
    asked = supervisor.run(Command(["sh", "-c", _SURVEY, "sh", user_space], "survey", 120, sampled=False))
    asked.raise_if_interrupted()
    if not asked.ok:
        raise JobFailed(Status.ENVIRONMENT_ERROR, f"the environment does not start: {asked.reason}")
    found = dict(re.findall(r"^(os|driver): (.*\S)", asked.stdout, re.MULTILINE))
    drivers = [
        driver for driver in (found.get("driver"), fields.get("driver")) if driver and driver != "ROCm"
    ]
    return {**fields, "os": found.get("os"), "driver": ", ".join(drivers) or None}
