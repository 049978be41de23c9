"""Decompositions of ops into simpler ops, avoiding overflow and catastrophic cancellation."""

import functools
from collections.abc import Callable

from conformance.formats.tfjs.rewrites import layout, ops
from conformance.formats.tfjs.rewrites.attributes import FLOAT
from conformance.formats.tfjs.rewrites.builder import Operand, RewriteContext, Tensor
from conformance.formats.tfjs.rewrites.model import list_operands, parse_tensor_name
from conformance.formats.tfjs.rewrites.pointwise import apply_sign, cast, emit_op, negate, select
from conformance.formats.tfjs.rewrites.rule_application import Rule, map_ops_to_rule
from conformance.formats.tfjs.rewrites.rules.fusions import emit_batch_norm, has_channels_last

# A WebGPU shader can bind eight buffers, and one of them is its output.
_MAX_ADDENDS = 7
_SELU_SCALE = 1.0507009873554805
_SELU_ALPHA = 1.6732632423543772


def split_add_n(context: RewriteContext) -> Tensor | None:
    addends = context.operands
    if len(addends) <= _MAX_ADDENDS:
        return None
    while len(addends) > _MAX_ADDENDS:
        addends = [
            context.emit_same_op(*addends[:_MAX_ADDENDS], N=_MAX_ADDENDS),
            *addends[_MAX_ADDENDS:],
        ]
    return context.emit_same_op(*addends, N=len(addends))


def drop_shape_check(context: RewriteContext) -> Tensor:
    return context.operands[0]


def _exp_negative_abs(x: Tensor) -> Tensor:
    """Return exp(-|x|), which cannot overflow."""
    return emit_op("Exp", negate(emit_op("Abs", x)))


def _tanh(x: Tensor) -> Tensor:
    expm1 = emit_op("Expm1", emit_op("Abs", x) * -2)
    return apply_sign(x, expm1 / (-2 - expm1))


def _sigmoid(x: Tensor) -> Tensor:
    decay = _exp_negative_abs(x)
    return select(x < 0, decay, 1) / (decay + 1)


def _relu(x: Tensor) -> Tensor:
    return select(x < 0, 0, x)


def _prelu(x: Tensor, slope: Operand) -> Tensor:
    return select(x < 0, x * slope, x)


def _elu(x: Tensor, alpha: float = 1) -> Tensor:
    return select(x < 0, emit_op("Expm1", x) * alpha, x)


def _clip(x: Tensor, low: Operand, high: Operand) -> Tensor:
    return select(x < low, low, select(x > high, high, x))


def _square(x: Tensor) -> Tensor:
    return x * x


def _reduce_last_axis(op: str, x: Tensor) -> Tensor:
    return x.context.emit(op, x, x.context.constant([-1]), keep_dims=True)


def _softmax(x: Tensor) -> Tensor:
    exponentials = emit_op("Exp", x - _reduce_last_axis("Max", x))
    return exponentials / _reduce_last_axis("Sum", exponentials)


def _log_softmax(x: Tensor) -> Tensor:
    shifted = x - _reduce_last_axis("Max", x)
    return shifted - emit_op("Log", _reduce_last_axis("Sum", emit_op("Exp", shifted)))


def _mean(x: Tensor, axes: Tensor) -> Tensor:
    count = layout.count_elements(x.shape[axis] for axis in layout.read_axes(axes, x.rank))
    # Divide first, because the sum may overflow where the mean does not.
    scaled = x / (count if isinstance(count, int) else cast(count, FLOAT))
    return x.context.emit("Sum", scaled, axes, keep_dims=bool(x.context["keep_dims"]))


def _batch_norm(context: RewriteContext) -> Tensor | None:
    consumed_ports = {
        parse_tensor_name(name) for node in context.body.nodes for name in list_operands(node)
    }
    has_used_statistics = any(
        name == context.node["name"] and port for name, port in consumed_ports
    )
    if context["is_training"] or has_used_statistics or not has_channels_last(context):
        return None
    return emit_batch_norm(*context.operands, epsilon=context["epsilon"])


def _leaky_relu(x: Tensor) -> Tensor:
    slope = x.context["alpha"]
    return _prelu(x, 0.2 if slope is None else slope)


def _build_float_rule(decompose: Callable[..., Tensor]) -> Rule:
    return lambda context: (
        decompose(*context.operands) if context.operands[0].dtype == FLOAT else None
    )


_FLOAT_DECOMPOSITIONS: dict[str, Callable[..., Tensor]] = {
    "Abs": lambda x: apply_sign(x, x),
    "ClipByValue": _clip,
    "DivNoNan": lambda x, y: select(emit_op("Equal", y, 0), 0, x / y),
    "Elu": _elu,
    "LeakyRelu": _leaky_relu,
    "LogSoftmax": _log_softmax,
    "Mean": _mean,
    "Neg": negate,
    "Prelu": _prelu,
    "Reciprocal": lambda x: 1 / x,
    "Relu": _relu,
    "Relu6": lambda x: _clip(x, 0, 6),
    "Rsqrt": lambda x: 1 / emit_op("Sqrt", x),
    "Selu": lambda x: _elu(x, _SELU_ALPHA) * _SELU_SCALE,
    "Sigmoid": _sigmoid,
    "Sign": lambda x: select(x > 0, 1, select(x < 0, -1, x)),
    "Softmax": _softmax,
    "Softplus": lambda x: _relu(x) + emit_op("Log1p", _exp_negative_abs(x)),
    "Square": _square,
    "SquaredDifference": lambda x, y: _square(x - y),
    "Sub": lambda x, y: x + negate(y),
    "Tanh": _tanh,
}

DECOMPOSITIONS: dict[str, Rule] = {
    **{op: _build_float_rule(decompose) for op, decompose in _FLOAT_DECOMPOSITIONS.items()},
    **map_ops_to_rule(ops.BATCH_NORMS, _batch_norm),
    "AddN": lambda context: functools.reduce(Tensor.__add__, context.operands),
    "BiasAdd": lambda context: (
        emit_op("AddV2", *context.operands) if has_channels_last(context) else None
    ),
}
