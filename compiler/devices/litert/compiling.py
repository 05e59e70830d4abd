"""From a program to its .tflite."""

from compiler.devices.deploying import Compilation, package_folder
from compiler.spec.deployments import Deployed


def litert(compilation: Compilation) -> Deployed:
    package_folder("ai_edge_litert", "litert")  # whose schema the modules below import
    from compiler.devices.litert import emitter, importing
    from compiler.devices.litert.products import ProductBuilder
    from compiler.devices.litert.rules import OVERRIDES
    from compiler.graph.passes.batch_norms import without_batch_norms
    from compiler.lowering.walker import Walker

    builder, name = ProductBuilder(), compilation.program.name
    if compilation.graph is None:
        function = importing.from_stablehlo(builder, compilation)
    else:
        builder.overrides = OVERRIDES
        function = Walker(builder).lower(without_batch_norms(compilation.graph))
    emitter.write(function, name, compilation.out / f"{name}.tflite")
    return Deployed(f"{name}.tflite", "unverified")
