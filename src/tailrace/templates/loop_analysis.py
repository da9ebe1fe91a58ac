"""Rewrites a template's loops so that they do less work. No rewrite changes the output.

`insert_early_exits` ends a search loop once it has found its result. Jinja has no `break` by default, so templates set
a flag and keep iterating, which takes quadratic time when the search runs once per message:

    {% for m in later %}{% if not ns.found %}...{% endif %}{% endfor %}

An iteration that skips the `if` changes nothing, so every later iteration would skip it too.

`insert_checkpoint_hooks` prepares the top-level loops for `checkpoints.py`. It lists the variables that each loop can
read, directly or through macros. A variable is *indexed* if all its uses have one of these forms, which either do not
depend on appended items or report at run time that they do:

    messages[i]        {% for i in range(start, messages | length) %}
"""

from collections.abc import Iterable, Iterator

from jinja2 import nodes

# The filter names contain spaces, so no template can refer to them.
VARIABLES_FILTER, LOOP_FILTER = "capture variables", "begin a loop"
ITERATION_FILTER, SCAN_FILTER = "begin an iteration", "scan a list"

# For every iteration but the last, these do not depend on the number of items.
_STABLE_LOOP_ATTRIBUTES = frozenset({"index", "index0", "first", "last", "previtem", "nextitem"})


def apply_filter(node: nodes.Node, name: str, *arguments: nodes.Expr) -> nodes.Filter:
    return nodes.Filter(node, name, list(arguments), [], None, None, lineno=node.lineno or 1)


def insert_early_exits(template: nodes.Template) -> None:
    """Add a `break` to each loop whose whole body is guarded by a flag that only that body can change."""
    for loop in list(template.find_all(nodes.For)):
        if not _is_simple_loop(loop) or not loop.body or not isinstance(branch := loop.body[-1], nodes.If):
            continue
        preamble = loop.body[:-1]
        if not all(map(_is_local_assignment, preamble)):
            continue
        local_names = {"loop"} | {name.name for name in _iter_names([loop.target, *preamble]) if name.ctx != "load"}
        if not branch.body and _is_flag(branch.test, local_names):
            branch.body = [nodes.Break(lineno=branch.lineno)]
        elif not branch.elif_ and not branch.else_:
            guard = branch.test
            while isinstance(guard, nodes.And):
                guard = guard.left
            if _is_flag(guard, local_names):
                exit_statement = nodes.If(nodes.Not(guard), [nodes.Break()], [], []).set_lineno(branch.lineno)
                loop.body.insert(0, exit_statement)


def insert_checkpoint_hooks(template: nodes.Template) -> None:
    """Add the filters that call a `LoopRecorder` to each top-level loop whose reads can be listed."""
    macros = list(template.find_all(nodes.Macro))
    blocks = list(_iter_top_level_blocks(template.body))
    macros_by_name = {node.name: node for block in blocks for node in block if isinstance(node, nodes.Macro)}
    if len(macros_by_name) < len(macros):  # a nested or redefined macro cannot be identified by its name
        return
    loops = [(block, node) for block in blocks for node in block if isinstance(node, nodes.For)]
    for loop_id, (block, loop) in enumerate(loops):
        if not _is_simple_loop(loop):
            continue
        uses = _VariableUses(macros_by_name)
        for statement in loop.body:
            uses.collect_uses(statement)
        if uses.depends_on_item_count:
            continue
        indexed_names = sorted(uses.indexed_names - uses.other_names)
        variables = [nodes.Name(name, "load") for name in (*indexed_names, *sorted(uses.other_names))]
        description = nodes.Const((len(indexed_names), tuple(uses.macro_names)))
        # In its own scope, reading the variables does not affect how Jinja resolves their names elsewhere.
        capture = nodes.Scope([nodes.ExprStmt(apply_filter(description, VARIABLES_FILTER, *variables))])
        block.insert(next(index for index, node in enumerate(block) if node is loop), capture.set_lineno(loop.lineno))
        loop.iter = apply_filter(loop.iter, LOOP_FILTER, nodes.Const(loop_id))
        skip = nodes.If(apply_filter(nodes.Const(None), ITERATION_FILTER), [nodes.Continue()], [], [])
        loop.body.insert(0, skip.set_lineno(loop.lineno))
        for scan, name in uses.scans:
            scan.iter = apply_filter(scan.iter, SCAN_FILTER, nodes.Name(name, "load"))


class _VariableUses:
    """Collects the variables that statements read. It includes their local variables, which is harmless."""

    def __init__(self, macros_by_name: dict[str, nodes.Macro]) -> None:
        self._macros_by_name = macros_by_name
        self.indexed_names: set[str] = set()
        self.other_names: set[str] = set()
        self.macro_names: list[str] = []
        self.scans: list[tuple[nodes.For, str]] = []  # a loop over a variable's indices, and that variable
        self.depends_on_item_count = False

    def collect_uses(self, node: nodes.Node) -> None:
        children: Iterable[nodes.Node] = node.iter_child_nodes()
        match node:
            case nodes.Getattr(node=nodes.Name(name="loop")) if node.attr in _STABLE_LOOP_ATTRIBUTES:
                return
            case nodes.Name(name="loop") | nodes.NSRef(name="loop"):
                self.depends_on_item_count = True
            case nodes.Name(name=name, ctx="load") | nodes.NSRef(name=name):
                self.other_names.add(name)
                if name in self._macros_by_name and name not in self.macro_names:
                    self.macro_names.append(name)
                    children = [self._macros_by_name[name]]
            case nodes.Getitem(node=nodes.Name(name=name)) if name != "loop" and not isinstance(node.arg, nodes.Slice):
                self.indexed_names.add(name)
                children = [node.arg]
            case nodes.For(
                iter=nodes.Call(
                    node=nodes.Name(name="range") as function,
                    args=[*start, nodes.Filter(node=nodes.Name(name=name), name="length", args=[])],
                    kwargs=[],
                    dyn_args=None,
                    dyn_kwargs=None,
                )
            ) if len(start) < 2 and name != "loop" and "range" not in self._macros_by_name:
                self.indexed_names.add(name)
                self.scans.append((node, name))
                children = [function, *start, *node.iter_child_nodes(exclude=("iter",))]
        for child in children:
            self.collect_uses(child)


def _iter_top_level_blocks(block: list[nodes.Node]) -> Iterator[list[nodes.Node]]:
    """Yield the statement lists that run at most once, in the template's scope, and write directly to its output."""
    yield block
    for node in block:
        if isinstance(node, nodes.If):
            for branch in (node.body, *(item.body for item in node.elif_), node.else_):
                yield from _iter_top_level_blocks(branch)


def _iter_names(roots: Iterable[nodes.Node]) -> Iterator[nodes.Name]:
    for root in roots:
        yield from [root] if isinstance(root, nodes.Name) else root.find_all(nodes.Name)


def _is_simple_loop(loop: nodes.For) -> bool:
    return not (loop.recursive or loop.test or loop.else_)


def _is_local_assignment(node: nodes.Node) -> bool:
    """Return whether `node` only sets a variable that lasts for one iteration. A call could have side effects."""
    return isinstance(node, nodes.Assign) and isinstance(node.target, nodes.Name) and not node.find(nodes.Call)


def _is_flag(test: nodes.Node, local_names: set[str]) -> bool:
    """Return whether `test` is `x.flag` or `not x.flag`, where `x` is not in `local_names`."""
    value = test.node if isinstance(test, nodes.Not) else test
    return (
        isinstance(value, nodes.Getattr) and isinstance(value.node, nodes.Name) and value.node.name not in local_names
    )
