"""Rewrites a template's AST so that the operations for which Jinja's sandbox has no hook pass through a filter.

`sandbox.py` implements the filters, which charge the rendering's budget and propagate taint masks.
"""

from typing import Any

from jinja2 import nodes
from jinja2.visitor import NodeTransformer

from tailrace.templates.loop_analysis import apply_filter

# The filter names contain spaces, so no template can refer to them.
CHARGE_FILTER, STEP_FILTER, LIST_FILTER = "charge a value", "charge a step", "adopt a list"
LITERAL_FILTER, CONCAT_FILTER = "trace a literal", "join with ~"
_MAX_CHEAP_CONSTANT_CHARS = 100


class MeteringTransformer(NodeTransformer):
    """Inserts the hooks that the sandbox lacks: for loop iterations, literals, slices, `~` and comparisons."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = super().generic_visit(node)
        if isinstance(node, nodes.TemplateData):
            return apply_filter(nodes.Const(node.data), LITERAL_FILTER)
        if isinstance(node, nodes.Const) and isinstance(node.value, str):
            return apply_filter(node, LITERAL_FILTER)
        if isinstance(node, nodes.Concat):
            return apply_filter(nodes.Tuple(node.nodes, "load"), CONCAT_FILTER)
        _unwrap_key_literals(node)
        if isinstance(node, nodes.For):
            node.body.insert(0, nodes.ExprStmt(apply_filter(nodes.Const(None), STEP_FILTER), lineno=node.lineno))
        elif isinstance(node, nodes.Compare) and not _is_cheap_comparison(node):
            return apply_filter(node, STEP_FILTER)
        elif isinstance(node, nodes.List):
            return apply_filter(node, LIST_FILTER)
        elif (
            isinstance(node, nodes.Dict)
            or (isinstance(node, nodes.Tuple) and node.ctx == "load")
            or (isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Slice))
        ):
            return apply_filter(node, CHARGE_FILTER)
        return node


def _unwrap_key_literals(node: nodes.Node) -> None:
    """Remove taint tracking from literals used as keys or in comparisons. They are never output; `str` is faster."""

    def unwrap_literal(child: nodes.Expr) -> nodes.Expr:
        return child.node if isinstance(child, nodes.Filter) and child.name == LITERAL_FILTER and child.node else child

    if isinstance(node, nodes.Getitem):
        node.arg = unwrap_literal(node.arg)
    elif isinstance(node, nodes.Compare | nodes.Operand):
        node.expr = unwrap_literal(node.expr)


def _is_cheap_comparison(node: nodes.Compare) -> bool:
    """Return whether `node` tests equality with a short constant, which takes constant time."""
    match node.ops:
        case [nodes.Operand(op="eq" | "ne", expr=nodes.Const(value=value))]:
            return len(str(value)) < _MAX_CHEAP_CONSTANT_CHARS
    return False
