"""A GPU for which gpubench has no telemetry, such as Intel's. It is locked and named like any other."""

from pathlib import Path
from typing import NoReturn

from gpubench_ops.host.gpus.device import GpuDevice, Identity, Unreadable

PCI_DEVICES = Path("/sys/bus/pci/devices")
# If one of these makers' GPUs gives no telemetry, its driver is at fault.
_MONITORED = ("0x10de", "0x1002")
_VENDORS = {"0x8086": "intel"}


class UnmonitoredGpu(GpuDevice):
    source = "no telemetry"

    def __init__(self, identity: Identity) -> None:
        self.identity = identity

    def used_mib(self) -> NoReturn:
        raise Unreadable(f"gpubench has no telemetry for this GPU ({self.identity.name})")

    total_mib = processes = power_w = energy_j = temperature_c = clock_mhz = throttling = used_mib

    def fingerprint(self) -> dict[str, str | None]:
        return {"gpu_name": self.identity.name}

    def selecting_variables(self) -> dict[str, str]:
        return {}


def at_address(address: str) -> GpuDevice | None:
    """Returns the PCI device with this address, unless it is one that should have telemetry."""
    for folder in PCI_DEVICES.glob("*"):
        if address.lower() in (folder.name, folder.name.removeprefix("0000:")):
            vendor, model = ((folder / name).read_text().strip() for name in ("vendor", "device"))
            identity = Identity(folder.name, f"PCI {vendor[2:]}:{model[2:]}", _VENDORS.get(vendor, vendor))
            return None if vendor in _MONITORED else UnmonitoredGpu(identity)
    return None
