"""Groups of tfjs ops that the rewrites and shape inference treat alike."""


def _parse_op_names(names: str) -> frozenset[str]:
    return frozenset(names.split())


# Ops that return their first operand unchanged.
PASS_THROUGH = _parse_op_names(
    "Identity Snapshot StopGradient EnsureShape Enter Exit NextIteration Switch"
)
PREDICATES = _parse_op_names("IsFinite IsInf IsNan LogicalNot")
UNARY = PREDICATES | _parse_op_names(
    "Abs Acos Acosh Asin Asinh Atan Atanh Cast Ceil Cos Cosh Elu Erf Exp Expm1 Floor LeakyRelu Log "
    "Log1p Neg OnesLike Reciprocal Relu Relu6 Round Rsqrt Selu Sigmoid Sign Sin Sinh Softplus Sqrt "
    "Square Tan Tanh ZerosLike"
)
COMPARISONS = _parse_op_names(
    "Equal Greater GreaterEqual Less LessEqual LogicalAnd LogicalOr NotEqual"
)
BROADCASTING = COMPARISONS | _parse_op_names(
    "Add AddN AddV2 Atan2 BiasAdd BitwiseAnd Div DivNoNan FloorDiv FloorMod Maximum Minimum Mod "
    "Mul Pow Prelu RealDiv SelectV2 SquaredDifference Sub"
)
REDUCTIONS = _parse_op_names("All Any Max Mean Min Prod Sum")
ARG_REDUCTIONS = _parse_op_names("ArgMax ArgMin")
CUMULATIVE = _parse_op_names("Cumprod Cumsum")
MATMULS = _parse_op_names("BatchMatMul BatchMatMulV2 MatMul")
CONVOLUTIONS = _parse_op_names("Conv2D DepthwiseConv2dNative")
POOLS = _parse_op_names("AvgPool MaxPool")
BATCH_NORMS = _parse_op_names("FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3")
PADS = _parse_op_names("MirrorPad Pad PadV2")
# Maps each fused op to its first step.
FUSED = {
    "_FusedConv2D": "Conv2D",
    "_FusedMatMul": "MatMul",
    "FusedDepthwiseConv2dNative": "DepthwiseConv2dNative",
}
LOOPS = _parse_op_names("StatelessWhile While")
BRANCHES = _parse_op_names("If StatelessIf")

# Ops whose output shapes depend only on their operands' shapes, and not on the values.
SHAPE_FROM_SHAPES = (
    (
        PASS_THROUGH
        | UNARY
        | BROADCASTING
        | CUMULATIVE
        | MATMULS
        | CONVOLUTIONS
        | POOLS
        | BATCH_NORMS
    )
    | frozenset(FUSED)
    | _parse_op_names(
        "AvgPool3D ClipByValue Complex ComplexAbs Conv3D Einsum GatherNd IdentityN Imag LRN "
        "LogSoftmax MaxPool3D Pack Rank Real ReverseV2 Select Shape Size Softmax Squeeze "
        "TensorScatterUpdate Unpack"
    )
)
# The indices of the operands whose values determine the output shape. For an op in neither table,
# any operand may.
SHAPE_OPERAND_INDICES = {
    **dict.fromkeys(REDUCTIONS | ARG_REDUCTIONS | PADS, (1,)),
    **dict.fromkeys(_parse_op_names("BroadcastTo ExpandDims Reshape Tile TopKV2 Transpose"), (1,)),
    **dict.fromkeys(_parse_op_names("OneHot RFFT ResizeBilinear ResizeNearestNeighbor"), (1,)),
    **dict.fromkeys(_parse_op_names("Conv2DBackpropInput Fill Split"), (0,)),
    **dict.fromkeys(_parse_op_names("GatherV2 ScatterNd"), (2,)),
    **dict.fromkeys(_parse_op_names("Slice SplitV"), (1, 2)),
    "ConcatV2": (-1,),
    "StridedSlice": (1, 2, 3),
}
# Ops whose outputs depend only on their operands.
PURE = (
    SHAPE_FROM_SHAPES
    | frozenset(SHAPE_OPERAND_INDICES)
    | _parse_op_names("BroadcastArgs LinSpace Range")
)
