"""Turn a rule for one node into a rewrite of a whole model."""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from conformance.formats.onnx.rewrites.context import InapplicableError, RewriteContext, require
from conformance.formats.onnx.rewrites.editor import Editor
from conformance.formats.onnx.rewrites.model import (
    OnnxModel,
    get_node_name,
    iter_node_graphs,
    iter_nodes,
)
from conformance.graph.rewrites import ObservedValues, Rewrite, RewriteResult

Rule = Callable[[RewriteContext], ir.Value | Sequence[ir.Value]]
# Returns whether it changed the model for the given node.
NodeTransform = Callable[[Editor, ir.Node], bool]
_MIN_OPSET = 11
_INLINE_OVERLOAD = "to be inlined"


def rule(
    name: str, ops: str, reason: str, min_opset: int = _MIN_OPSET
) -> Callable[[Rule], Rewrite[OnnxModel]]:
    """Decorate a function that builds a node's replacement outputs or raises InapplicableError.

    `name` is stored in reports as `rewrites[].name`, so it must never change. `ops` lists the
    matching ops as `get_qualified_op` names them, separated by spaces, or is "*" for all.
    """

    def matches_op(node: ir.Node) -> bool:
        return ops == "*" or get_qualified_op(node) in ops.split()

    def decorate(build: Rule) -> Rewrite[OnnxModel]:
        def build_if_applicable(context: RewriteContext) -> ir.Value | Sequence[ir.Value]:
            require(matches_op(context.node) and context.opset >= min_opset)
            # In an opset newer than the installed onnx, an op may have different semantics.
            require(ops == "*" or context.opset <= onnx.defs.onnx_opset_version())
            return build(context)

        def apply(
            model: OnnxModel, names: Collection[str] | None, observed_values: ObservedValues
        ) -> RewriteResult[OnnxModel]:
            if not any(map(matches_op, iter_nodes(model.ir_model))):
                return RewriteResult(model, ())
            return transform_nodes(
                partial(try_rule, build_if_applicable), model, names, observed_values
            )

        return Rewrite(name, reason, apply)

    return decorate


def get_qualified_op(node: ir.Node) -> str:
    """Return the op type with a domain prefix: "Gelu" for ONNX, and "ms.Gelu" for onnxruntime."""
    prefix = {"": "", "com.microsoft": "ms."}.get(node.domain, f"{node.domain}.")
    return prefix + node.op_type


def try_rule(build: Rule, editor: Editor, node: ir.Node) -> bool:
    context = RewriteContext(editor, node)
    try:
        context.commit(build(context))
    except InapplicableError:
        context.discard()
        return False
    return True


def transform_nodes(
    transform: NodeTransform,
    model: OnnxModel,
    names: Collection[str] | None,
    observed_values: ObservedValues,
) -> RewriteResult[OnnxModel]:
    """Apply `change` to the nodes in `names`, including their subgraphs and called functions."""
    editor = Editor(model, observed_values)

    def iter_selected_nodes() -> Iterator[tuple[str, ir.Node]]:
        for node in editor.ir_model.graph:
            origin = editor.get_origin(node)
            name = origin if names is None or origin in names else get_node_name(node)
            if names is None or name in names:
                yield from ((name, nested_node) for nested_node in _iter_nested_nodes(node))

    inlined: set[str] = set()
    # Inline selected calls: other callers may use the function with other dtypes and ranks.
    while True:
        functions = editor.ir_model.functions
        calls = [
            (name, node)
            for name, node in iter_selected_nodes()
            if node.op_identifier() in functions
        ]
        if not calls:
            break
        call_name, call = calls[0]
        inlined.add(call_name)
        _inline_call(editor, call, call_name)
    changed = {
        name: None
        for name, node in list(iter_selected_nodes())
        if node.graph and transform(editor, node)
    }
    if not changed:
        return RewriteResult(model, ())
    if inlined - set(changed):
        return transform_nodes(transform, model, changed, observed_values)
    return RewriteResult(editor.model, tuple(changed))


def _iter_nested_nodes(node: ir.Node) -> Iterator[ir.Node]:
    for graph in iter_node_graphs(node):
        yield from ir.traversal.RecursiveGraphIterator(graph)
    yield node


def _inline_call(editor: Editor, call: ir.Node, origin: str) -> None:
    """Replace this one `call` with the body of its function."""
    ir_model = editor.ir_model
    existing_nodes = set(editor.ir_model.graph)
    function = ir_model.functions[call.op_identifier()].clone()
    function.overload = call.overload = _INLINE_OVERLOAD
    ir_model.functions[function.identifier()] = function
    InlinePass(criteria=lambda candidate: candidate is function)(ir_model)
    editor.model.origins.update(
        {get_node_name(node): origin for node in ir_model.graph if node not in existing_nodes}
    )
