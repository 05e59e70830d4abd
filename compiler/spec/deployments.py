"""The values of the key `deploy`, and what a manifest says of a file that a device loads."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from compiler.spec.devices import Device, register_deployment
from compiler.spec.verification import LayerAgreement


def _built_in(name: str, folder: str, entry: str, targets: tuple[str, ...], packages: tuple[str, ...]) -> None:
    code = f"compiler.devices.{folder}"
    register_deployment(Device(name, targets, f"{code}.compiling:{entry}", f"{code}.runner:{entry.upper()}", packages))


_ARM_SDK = ("model_converter", "vgf_library", "scenario_runner")
_VULKAN = (*(f"ai_ml_sdk_{part}" for part in _ARM_SDK), "ai_ml_emulation_layer_for_vulkan")
_IREE = ("stablehlo", "tosa", "linalg"), ("iree_base_compiler", "iree_base_runtime")
_built_in("litert", "litert", "litert", ("stablehlo",), ("ai_edge_litert",))
_built_in("vgf", "vulkan", "vgf", ("tosa",), _VULKAN)
_built_in("iree", "iree", "this_machine", *_IREE)
_built_in("iree-aarch64", "iree", "aarch64", *_IREE)
_built_in("iree-riscv64", "iree", "riscv64", *_IREE)


class Deployed(Struct, frozen=True, omit_defaults=True):
    """It is verified only if this very file ran on its own runtime, and reached the floor of every output."""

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
