"""Rules for a convolution or matmul that the converter fused with the ops after it."""

from conformance.formats.tfjs.rewrites import ops
from conformance.formats.tfjs.rewrites.builder import RewriteContext, Tensor
from conformance.formats.tfjs.rewrites.inference import UnknownError
from conformance.formats.tfjs.rewrites.pointwise import emit_op

_CONTRACTION_ATTRIBUTES = (
    *("strides", "padding", "explicit_paddings", "dilations", "data_format"),
    *("transpose_a", "transpose_b"),
)
# The only fused steps that wasm supports.
_PORTABLE_STEPS = ("BiasAdd", "NoOp", "Relu", "Relu6", "Prelu")
_DEFAULT_LEAKY_RELU_ALPHA = 0.2


def reshape_bias_to_vector(context: RewriteContext) -> Tensor | None:
    """Reshape a per-channel constant bias to a vector, and keep the node fused."""
    if (
        _get_fused_steps(context)[:1] != ["BiasAdd"]
        or not has_channels_last(context)
        or _has_transposed_operand(context)
    ):
        return None
    x, weights, bias, *extra_operands = context.operands
    bias_shape = bias.info.shape or ()
    rank = 2 if context.op == "_FusedMatMul" else 4
    if bias.info.weight is None or not (channels := _get_output_channels(context)):
        return None
    if not 1 < len(bias_shape) <= rank or bias_shape != (*[1] * (len(bias_shape) - 1), channels):
        return None
    # A Reshape would not work: wasm uses the shape with which the data was first stored.
    return context.emit_same_op(
        x, weights, context.emit_reshaped_weight(bias.info.weight, (channels,)), *extra_operands
    )


def unfuse_if_unportable(context: RewriteContext) -> Tensor | None:
    """Unfuse a node with a step that wasm lacks, or with a bias that is not per-channel.

    The converter fuses any addition as a bias, but wasm requires one value per channel.
    """
    steps = _get_fused_steps(context)
    has_portable_steps = all(step in _PORTABLE_STEPS for step in steps)
    if has_portable_steps and ("BiasAdd" not in steps or _has_portable_bias(context)):
        return None
    return unfuse(context)


def _has_transposed_operand(context: RewriteContext) -> bool:
    """Return whether a matmul transposes an operand, in which case wasm adds the bias wrongly."""
    return bool(context["transpose_a"] or context["transpose_b"])


def _has_portable_bias(context: RewriteContext) -> bool:
    if _has_transposed_operand(context):
        return False
    bias = context.operands[2].info
    return bias.weight is not None and bias.shape == (_get_output_channels(context),)


def unfuse(context: RewriteContext) -> Tensor:
    return emit_fused_steps(context, emit_contraction(context, *context.operands[:2]))


def emit_contraction(
    context: RewriteContext, x: Tensor, weights: Tensor, **overrides: object
) -> Tensor:
    """Emit only the node's convolution or matmul, whether or not the node is fused."""
    attributes = {
        name: context.node["attr"][name]
        for name in _CONTRACTION_ATTRIBUTES
        if context[name] is not None
    }
    return context.emit(ops.FUSED.get(context.op, context.op), x, weights, **attributes | overrides)


def emit_fused_steps(context: RewriteContext, x: Tensor) -> Tensor:
    """Apply the node's fused steps to `x`, the result of its convolution or matmul."""
    if not has_channels_last(context):
        raise UnknownError
    extra_operands = iter(context.operands[2:])
    for step in _get_fused_steps(context):
        if step in ("BiasAdd", "Add", "Prelu"):
            x = emit_op("Prelu" if step == "Prelu" else "AddV2", x, next(extra_operands))
        elif step == "FusedBatchNorm":
            x = emit_batch_norm(
                x, *(next(extra_operands) for _ in range(4)), epsilon=context["epsilon"]
            )
        elif step == "LeakyRelu":
            alpha = context["leakyrelu_alpha"]
            x = context.emit(step, x, alpha=_DEFAULT_LEAKY_RELU_ALPHA if alpha is None else alpha)
        elif step in ops.UNARY:
            x = emit_op(step, x)
        elif step != "NoOp":
            raise UnknownError
    return x


def emit_batch_norm(x: Tensor, *statistics: Tensor, epsilon: float | None) -> Tensor:
    if epsilon is None:
        raise UnknownError
    scale, offset, mean, variance = statistics
    return (x - mean) * (scale * emit_op("Rsqrt", variance + epsilon)) + offset


def has_channels_last(context: RewriteContext) -> bool:
    return context["data_format"] in (None, "NHWC")


def _get_fused_steps(context: RewriteContext) -> list[str]:
    return list(context["fused_ops"] or [])


def _get_output_channels(context: RewriteContext) -> int | None:
    """Return the number of output channels, or None if it is not static."""
    if (weight_shape := context.operands[1].info.shape) is None:
        return None
    if context.op == "_FusedMatMul":
        return weight_shape[1]
    multiplier = 1 if context.op == "_FusedConv2D" else weight_shape[2]
    return multiplier and weight_shape[3] and multiplier * weight_shape[3]
