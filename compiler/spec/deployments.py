"""The values of the key `deploy`, and what a manifest says of a file that a device loads."""

from dataclasses import replace
from typing import Annotated, Literal

from msgspec import Meta, Struct

from compiler.spec.devices import Device
from compiler.spec.verification import LayerAgreement

DEPLOYMENTS: dict[str, Device] = {}


def register_deployment(device: Device) -> None:
    DEPLOYMENTS[device.name] = device


def _device(name: str, folder: str, entry: str, targets: tuple[str, ...], packages: tuple[str, ...]) -> Device:
    code = f"compiler.devices.{folder}"
    return Device(name, targets, f"{code}.compiling:{entry}", f"{code}.runner:{entry.upper()}", packages)


_ARM_SDK = ("model_converter", "vgf_library", "scenario_runner")
_VULKAN = (*(f"ai_ml_sdk_{part}" for part in _ARM_SDK), "ai_ml_emulation_layer_for_vulkan")
_IREE = ("stablehlo", "tosa", "linalg"), ("iree_base_compiler", "iree_base_runtime")
_LITERT = _device("litert", "litert", "litert", ("stablehlo",), ("ai_edge_litert",))
register_deployment(replace(_LITERT, quantizes_outputs=True))
register_deployment(replace(_device("vgf", "vulkan", "vgf", ("tosa",), _VULKAN), tools=("vulkan",)))
register_deployment(replace(_device("iree", "iree", "this_machine", *_IREE), is_this_machine=True))
for _processor in ("aarch64", "riscv64"):
    _crossed = _device(f"iree-{_processor}", "iree", _processor, *_IREE)
    register_deployment(replace(_crossed, tools=(f"iree-{_processor}", f"qemu-{_processor}")))


class Deployed(Struct, frozen=True, omit_defaults=True):
    """A file for a device.

    It is verified only if this very file ran on its own runtime, and reached the floor of every output.
    """

    file: str
    status: Literal["verified", "unverified"]
    reason: Annotated[str, Meta(description="Why it is unverified")] | None = None
    runtime: Annotated[str, Meta(description="What it ran on")] | None = None
    min_sqnr_db: Annotated[float, Meta(description="Its worst output; left out where all are exact")] | None = None
    layers: LayerAgreement | None = None
    scenario: Annotated[str, Meta(description="For Arm's scenario runner, on the first sample")] | None = None
    parameters: Annotated[str, Meta(description="The file of weights that it reads")] | None = None
    run_flags: Annotated[list[str], Meta(description="For iree-run-module, in the bundle's folder")] | None = None

    @property
    def files(self) -> list[str]:
        return [name for name in (self.file, self.scenario, self.parameters) if name]
