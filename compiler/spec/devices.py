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
    # The folders in the Python environment, or programs on the PATH, that its runner needs. The keys have these too.
    tools: tuple[str, ...] = ()
    # Whether its compiler uses all that this machine's processor has, so that another machine needs another file.
    is_this_machine: bool = False
    # Whether its int8 kernels give only int8. A static recipe then quantizes each layer's output too.
    quantizes_outputs: bool = False
    # For integer-only programs: the function that gives its `Profile` from its name, and its `IntegerBuilder`.
    profile: str = "compiler.devices.generic:profile"
    builder: str = "compiler.devices.generic:GenericBuilder"


# What an integer-only program is made for when the entry names no NPU.
GENERIC = Device("generic")
# The values of the key `npu`.
NPUS: dict[str, Device] = {}


def register_npu(device: Device) -> None:
    NPUS[device.name] = device


def npu_named(name: str | None) -> Device:
    return GENERIC if name is None else NPUS[name]


_ETHOS = "compiler.devices.ethos_u"
_U85 = Device(
    "ethos-u85",
    compiler=f"{_ETHOS}.vela:compile_program",
    packages=("ethos_u_vela",),
    profile=f"{_ETHOS}.chips:u85",
    builder=f"{_ETHOS}.builder:EthosBuilder",
)
_U55 = replace(_U85, name="ethos-u55", profile=f"{_ETHOS}.chips:u55", builder=f"{_ETHOS}.u55:U55Builder")
_U65 = replace(_U55, name="ethos-u65")
# Each family's sizes, in 8-bit multiply-accumulates for each cycle.
for _family, _sizes in {_U55: (32, 64, 128, 256), _U65: (256, 512), _U85: (128, 256, 512, 1024, 2048)}.items():
    for _macs in _sizes:
        register_npu(replace(_family, name=f"{_family.name}-{_macs}"))

# The name of the program that does what the device cannot, and runs before the model's own.
HOST = "host"


class ModuleCycles(Struct, frozen=True):
    module: str
    cycles: int


class NpuProgram(Struct, frozen=True, omit_defaults=True):
    """Vela's output and estimates. `flash_bytes` is the read-only memory for weights and commands, of whatever kind."""

    file: str
    device: str
    system_config: str
    memory_mode: str
    cycles: int
    milliseconds: float
    sram_bytes: int
    flash_bytes: int
    costliest: list[ModuleCycles]
    # What the estimates assume: the NPU's clock, and the kind of memory that holds the weights.
    clock_mhz: int | None = None
    weights_memory: str | None = None
    # Vela's options for the budget of SRAM.
    options: tuple[str, ...] = ()
    # Where each input and output starts, in bytes from the start of the arena.
    arena_offsets: dict[str, int] = {}
    header: str | None = None
