"""Finds the gate of a model that computes its logits itself, outside its experts' runner."""

import ast
import functools
import inspect
import textwrap

# Nothing else in these models calls the gate.
_BLOCKS = {
    "Glm4MoE",
    "GraniteMoeMoE",
    "Llama4MoE",
    "MLPBlock",  # gpt-oss.
    "MiniMaxM2MoE",
    "MixtralMoE",
    "NemotronHMoE",
    "OlmoeMoE",
}


_PRODUCTS = {"self.gate", "self.router", "rocm_unquantized_gemm"}


@functools.cache
def name_in(block: type) -> str | None:
    """The gate's attribute, if the block's `forward` only hands its logits to `self.experts`."""
    if block.__name__ not in _BLOCKS or not block.__module__.startswith("vllm."):
        return None
    nodes = list(ast.walk(ast.parse(textwrap.dedent(inspect.getsource(block.forward)))))  # type: ignore[attr-defined]
    passed = [
        ast.unparse(logits)
        for node in nodes
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "self.experts"
        for logits in (
            *node.args[1:2],
            *(each.value for each in node.keywords if each.arg == "router_logits"),
        )
    ]
    # Its logits are named only where a product gives them, and where the experts get them.
    uses = [node for node in nodes if isinstance(node, ast.Name) and node.id in passed]
    sources = [
        ast.unparse(node.value.func)
        for node in nodes
        if isinstance(node, ast.Assign) and isinstance(node.value, ast.Call)
        if ast.unparse(node.targets[0]) in (*passed, *(f"({each}, _)" for each in passed))
    ]
    gates = [each.removeprefix("self.") for each in sources if each in ("self.gate", "self.router")]
    return (
        gates[0]
        if len(passed) == len(gates) == 1
        and len(uses) == 1 + len(sources)
        and set(sources) <= _PRODUCTS
        else None
    )
