"""Tests regions in and around code that `torch.compile` compiles. The suite runs this with real PyTorch.

PERFTAP_TEST_BACKEND chooses another back end than the quick one, such as `inductor`.
"""

import contextlib
import importlib
import logging
import os
import sys
import unittest

# The first argument names the package to import first.
importlib.import_module(sys.argv.pop(1))
if "perftap" in sys.modules:
    assert "torch" not in sys.modules

import perftap
import torch
from regions import work
from torch.utils.checkpoint import checkpoint

BACKEND = os.environ.get("PERFTAP_TEST_BACKEND", "eager")
INPUT = torch.arange(8.0)
LOGGED = []


def setUpModule():
    perftap.init()
    work(5)
    handler = logging.Handler()
    handler.emit = lambda record: LOGGED.append(record.getMessage())
    logging.getLogger("perftap").addHandler(handler)


@perftap.region("decorated")
def double(x):
    return x * 2


@perftap.region("generator")
def halves(x):
    yield x / 2
    yield x / 2


@contextlib.contextmanager
def phase(name):
    with perftap.region(name):
        yield


class Layer(torch.nn.Module):
    def __init__(self, name):
        super().__init__()
        self.name = name

    @perftap.region("forward")
    def forward(self, x):
        with perftap.region(self.name):
            return x.sin()


def calls(window):
    return {row["path"]: row["calls"] for row in window.regions()}


class Compiling(unittest.TestCase):
    def setUp(self):
        torch.compiler.reset()
        self.graphs = []

    def compile(self, function, fullgraph=True):
        def backend(graph, inputs):
            self.graphs.append([node.target for node in graph.graph.nodes if node.op.startswith("call_")])
            return torch._dynamo.lookup_backend(BACKEND)(graph, inputs)

        return torch.compile(function, fullgraph=fullgraph, backend=backend)

    def test_every_kind_of_region_leaves_the_graph_as_it_was(self):
        def plain(x):
            x = (x + 1) * 2
            return (x / 2 + x / 2).cos().exp()

        def marked(x):
            @perftap.region("local")
            def local(x):
                return x.exp()

            with perftap.region("block"):
                x = double(x + 1)
            with phase("phase"):
                first, second = halves(x)
                return local((first + second).cos())

        expected, compiled = self.compile(plain)(INPUT), self.compile(marked)
        with perftap.window() as window:
            for _ in range(3):
                with perftap.region("step"):
                    work(1000)
                    torch.testing.assert_close(compiled(INPUT), expected)
        self.assertEqual(self.graphs, 2 * self.graphs[:1])
        # Not even the call that compiled the graph counts for the regions in it.
        self.assertEqual(calls(window), {"step": 3})
        self.assertIn("torch.compile", window.windows()[0]["warnings"])
        self.assertIn("torch.compile", window.summary())
        self.assertEqual(["torch.compile" in message for message in LOGGED], [True])

    def test_a_region_around_a_compiled_call_counts_its_work(self):
        # The result has more pages than malloc keeps, so each call faults all of them in.
        pages, compiled = 10_000, self.compile(lambda x: double(x))
        large = torch.ones(pages * 1024)
        compiled(large)
        with perftap.window() as window, perftap.count("page-faults") as counts:
            for _ in range(3):
                perftap.region("around")(compiled)(large)
        [region] = window.regions()
        self.assertEqual((region["path"], region["calls"]), ("around", 3))
        # Huge pages make fewer faults, but never fewer than one for 512 pages.
        self.assertGreater(region["page-faults"], 3 * pages / 512)
        self.assertLessEqual(region["page-faults"], counts["page-faults"])

    def test_the_same_code_is_measured_when_it_is_not_compiled(self):
        layer = Layer("layer")
        compiled = self.compile(layer)
        with perftap.window() as window:
            for function in [compiled, layer, compiled, layer]:
                function(INPUT)
        self.assertEqual(calls(window), {"forward": 2, "forward/layer": 2})

    def test_decorated_functions_do_not_share_the_limit_on_recompiling(self):
        for index in range(torch._dynamo.config.recompile_limit + 1):
            function = perftap.region("top")(eval(f"lambda x: x + {index}"))
            torch.testing.assert_close(self.compile(function)(INPUT), INPUT + index)

    def test_a_checkpointed_block_has_its_gradient(self):
        def block(x):
            with perftap.region("block"):
                return double(x).sin()

        x = INPUT.clone().requires_grad_()
        self.compile(lambda x: checkpoint(block, x, use_reentrant=False))(x).sum().backward()
        torch.testing.assert_close(x.grad, 2 * (2 * INPUT).cos())

    def test_a_block_with_a_graph_break_is_measured_whole(self):
        def broken(x):
            with perftap.region("broken"):
                x = x + 1
                torch.compiler.disable(work)(1000)
                return x * 2

        compiled = self.compile(broken, fullgraph=False)
        compiled(INPUT)
        with perftap.window() as window:
            for _ in range(3):
                torch.testing.assert_close(compiled(INPUT), (INPUT + 1) * 2)
            with perftap.region("after"):
                pass
        self.assertEqual(calls(window), {"broken": 3, "after": 1})
        faults = {row["path"]: row["page-faults"] for row in window.regions()}
        self.assertAlmostEqual(faults["broken"], 3000, delta=300)


if __name__ == "__main__":
    unittest.main()
