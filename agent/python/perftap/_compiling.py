"""Lets regions step aside while `torch.compile` turns Python code into a graph.

PyTorch's compiler, Dynamo, interprets a function's bytecode once, and then runs the graph in its place. It
cannot follow a call into the shared library. A region could be made an operator of the graph, but the back
end fuses and reorders the work around it, so its figures would be those of other code. A region is therefore
left out of the graph, and the graph's work counts in the regions around the compiled call.

Dynamo is told through two attributes of functions, which PyTorch's own decorators set too. They need no
import of torch, and no check for it when a region runs.
"""

from __future__ import annotations

import functools
import logging

DROPPED_REGIONS = (
    "regions are not measured in code that torch.compile has compiled; put them around the compiled call"
)


def is_being_compiled() -> bool:
    """Returns False when Python runs it, and True in code that Dynamo is compiling."""
    return False


def has_dropped_regions() -> bool:
    """Returns whether Dynamo has left a region out of some graph of this process."""
    return _warn_once.cache_info().currsize > 0


def _answer_dynamo() -> bool:
    _warn_while_compiling()
    return True


def _warn_while_compiling() -> None:
    _warn_once()


@functools.cache
def _warn_once() -> None:
    # This is logged, because `-W error` would turn a Python warning into a failure of the compilation.
    logging.getLogger("perftap").warning("perftap: %s", DROPPED_REGIONS)


# Dynamo interprets the function in this attribute instead of the one that has it.
is_being_compiled._torchdynamo_inline = _answer_dynamo  # type: ignore[attr-defined]
# Dynamo calls a function with this attribute while it compiles, and leaves it out of the graph.
_warn_while_compiling._dynamo_marked_constant = True  # type: ignore[attr-defined]
