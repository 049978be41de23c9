"""The kind of rounding of each op of ONNX and LiteRT, and of each kernel of tfjs."""

from conformance.compare.error_model import OpKind

# Names are in lower case, without underscores. Any other op is opaque.
_NAMES_BY_KIND = {
    OpKind.EXACT: """
        abs argmax argmin batchtospacend broadcastto cast castlike ceil centercroppad clip
        clipbyvalue compress concat concatenation concatfromsequence constant constantofshape
        densify depthtospace dequantize dequantizelinear diag dropout dynamicquantizelinear
        dynamicupdateslice embeddinglookup expand expanddims eyelike fill flatten floor floordiv
        gather gatherblockquantized gatherelements gathernd gatherv2 globalmaxpool identity if imag
        loop matrixdiag matrixsetdiag max maximum maxpool maxpool2d maxpool3d maxpoolwithargmax
        maxunpool min minimum mirrorpad neg onehot oneslike optionalgetelement pack pad padv2
        quantize quantizelinear range readvariable real reducemax reducemin relu relu0to1 relu6
        relun1to1 reshape resizenearestneighbor reverse reversesequence reversev2 round scan
        scatterelements select selectv2 sequenceat sign slice spacetobatchnd spacetodepth
        sparsetodense split splitv squeeze step stridedslice tensorscatterupdate thresholdedrelu
        tile topk topkv2 transpose trilu unique unpack unsqueeze where zeroslike""",
    OpKind.IEEE: "add leakyrelu mul multiply prelu sub",
    OpKind.ROOT: "addn div realdiv reciprocal rsqrt sqrt square squareddifference",
    OpKind.EXPONENTIAL: "cosh exp floormod mod pow",
    OpKind.CANCELING: """
        acosh asinh atanh biasgelu celu elu erf expm1 fastgelu gelu hardsigmoid hardswish log log1p
        logistic mish quickgelu selu sigmoid sinh softplus softsign swish tanh""",
    OpKind.TRIGONOMETRIC: "acos asin atan atan2 cos sin",
    OpKind.TANGENT: "tan",
    OpKind.SOFTMAX: "softmax",
    OpKind.INTERPOLATION: """
        cropandresize gridsample resize resizebilinear roialign transform upsample""",
    OpKind.REDUCTION: """
        averagepool averagepool2d avgpool avgpool3d globalaveragepool mean prod reducel1 reducel2
        reducemean reduceprod reducesum reducesumsquare segmentsum sum unsortedsegmentsum""",
    OpKind.PRODUCT: """
        batchmatmul conv conv2d conv2dbackpropinput conv3d conv3dbackpropinputv2 conv3dtranspose
        convtranspose depthwiseconv2d depthwiseconv2dnative einsum fullyconnected fusedconv
        fusedconv2d fuseddepthwiseconv2d fusedmatmul gemm matmul matmulnbits transposeconv""",
    OpKind.CUMULATIVE: "cumprod cumsum groupnorm groupnormalization instancenormalization",
    OpKind.RECURRENT: """
        bidirectionalsequencelstm dynamicquantizelstm gru logsoftmax lstm reducelogsum
        reducelogsumexp rnn unidirectionalsequencelstm unidirectionalsequencernn""",
}
KIND_BY_OP = {name: kind for kind, names in _NAMES_BY_KIND.items() for name in names.split()}


def normalize_op_name(op: str) -> str:
    return op.lower().replace("_", "")


def get_op_kind(op: str) -> OpKind:
    return KIND_BY_OP.get(normalize_op_name(op), OpKind.OPAQUE)
