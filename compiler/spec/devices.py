"""The devices that the keys `npu` and `deploy` name, and what a manifest says of a program that is made for one."""

from dataclasses import dataclass, replace

from msgspec import Struct


@dataclass(frozen=True)
class Device:
    """What loads a program once the device's own compiler has made one file of it.

    Its code is named as an entry point is, "module:attribute", so that checking a model list imports none of it.
    """

    name: str
    # The targets whose programs its compiler reads, the preferred one first.
    targets: tuple[str, ...] = ("tosa",)
    # The function that turns one program of a bundle into the file that the device loads.
    compiler: str | None = None
    # The `Runner` of that file, where this machine can have one.
    runner: str | None = None
    # The distributions that its compiler and runner use. Their versions are part of the cache's keys.
    packages: tuple[str, ...] = ()
    macs: int = 0  # 8-bit multiply-accumulates in a cycle
    # The system in Vela's `Arm/vela.ini` that cycles are estimated for.
    system: str = ""
    # Primitives that it has no op for, and those that it has for int8 alone.
    lacks: frozenset[str] = frozenset()
    int8_only: frozenset[str] = frozenset()
    has_bools: bool = True
    has_3d_kernels: bool = True
    reduces_int32_extremes: bool = True
    casts_down_from_int32: bool = True
    # Without it, Vela multiplies two activations one row at a time.
    has_matmul_unit: bool = True


_U55 = Device(
    "ethos-u55",
    system="Ethos_U55_High_End_Embedded",
    lacks=frozenset({"gather", "scatter", "select", "eq", "gt", "ge", "and", "or", "xor", "not", "div", "shr"}),
    int8_only=frozenset({"table", "matmul"}),
    has_bools=False,
    has_3d_kernels=False,
    reduces_int32_extremes=False,
    casts_down_from_int32=False,
    has_matmul_unit=False,
)
_U65 = replace(_U55, name="ethos-u65", system="Ethos_U65_High_End")
_U85 = Device("ethos-u85", system="Ethos_U85_SYS_DRAM_Mid")
_SIZES = {_U55: (32, 64, 128, 256), _U65: (256, 512), _U85: (128, 256, 512, 1024, 2048)}
DEVICES = {
    f"{family.name}-{macs}": replace(family, name=f"{family.name}-{macs}", macs=macs)
    for family, sizes in _SIZES.items()
    for macs in sizes
}
# The values of the key `deploy`.
DEPLOYMENTS: dict[str, Device] = {}


def register_deployment(device: Device) -> None:
    DEPLOYMENTS[device.name] = device


MEMORY_MODE = "Shared_Sram"
# The name of the program that does what the device cannot, and runs before the model's own.
HOST = "host"


class ModuleCycles(Struct, frozen=True):
    module: str
    cycles: int


class NpuProgram(Struct, frozen=True):
    """Vela's output and estimates. `flash_bytes` is the read-only memory for weights and commands."""

    file: str
    device: str
    system_config: str
    memory_mode: str
    cycles: int
    milliseconds: float
    sram_bytes: int
    flash_bytes: int
    costliest: list[ModuleCycles]
