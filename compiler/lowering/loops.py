"""The graph's loop, as each target's own."""

from compiler.graph.ir import Graph
from compiler.graph.op_sets import while_loop
from compiler.lowering.registry import rule
from compiler.lowering.walker import Walker
from compiler.primitives.builder import Builder
from compiler.primitives.primitive import P
from compiler.primitives.value import Value


@rule(while_loop, moves=True)
def loop(b: Builder, carried: list[Value], captured: list[Value], body: Graph) -> list[Value]:
    own = b.origin, b.results, b.op
    function = Walker(b).lower(body)
    b.origin, b.results, b.op = own
    whole = b.node(P.WHILE, [*carried, *captured], (), carried[0].dtype, body=function)
    return [b.node(P.RESULT, [whole], x.shape, x.dtype, index=index) for index, x in enumerate(carried)]
