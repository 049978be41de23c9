"""The registry of rewrites for tfjs graph models. docs/fix.md#rewrites lists them."""

from conformance.formats.tfjs.rewrites import functions, model, ops, weights
from conformance.formats.tfjs.rewrites.layout import MAX_RANK
from conformance.formats.tfjs.rewrites.rule_application import build_rule_rewrite, map_ops_to_rule
from conformance.formats.tfjs.rewrites.rules import (
    convolution,
    decompositions,
    floats,
    fusions,
    indexing,
    integers,
    matmul,
    ranks,
)
from conformance.graph.rewrites import Rewrite, RewriteRegistry

_CONVOLUTIONS = ops.CONVOLUTIONS | {op for op in ops.FUSED if ops.FUSED[op] in ops.CONVOLUTIONS}

_KNOWN_BUG_REWRITES = (
    build_rule_rewrite(
        "drop_ensure_shape",
        "An Identity for EnsureShape, which refuses a dynamic dimension.",
        {"EnsureShape": decompositions.drop_shape_check},
    ),
    build_rule_rewrite(
        "bias_as_vector",
        "A fused bias reshaped to a vector, since wasm takes no other.",
        map_ops_to_rule(ops.FUSED, fusions.reshape_bias_to_vector),
    ),
    build_rule_rewrite(
        "unfuse_unportable",
        "Separate nodes for a fusion with a bias or an activation that wasm does not take.",
        map_ops_to_rule(ops.FUSED, fusions.unfuse_if_unportable),
    ),
    build_rule_rewrite(
        "einsum_as_matmul",
        "Matrix products for Einsum, which wasm lacks.",
        {"Einsum": matmul.einsum_to_matmuls},
    ),
    build_rule_rewrite(
        "rank_at_most_4",
        "Axes merged, since some WebGL and WebGPU shaders do not compile past rank 4.",
        ranks.build_rank_rules(MAX_RANK),
    ),
    build_rule_rewrite(
        "stride_after_dilating",
        "A dilated convolution and then a strided slice, since tfjs does not take both at once.",
        map_ops_to_rule(_CONVOLUTIONS, convolution.split_stride_from_dilation),
    ),
    build_rule_rewrite(
        "explicit_padding",
        "A Pad before the convolution, since wasm's SAME padding is wrong at some sizes.",
        map_ops_to_rule(_CONVOLUTIONS, convolution.make_padding_explicit),
    ),
    build_rule_rewrite(
        "forward_cumulative",
        "The forward op between two reversals, since WebGPU's reverse one keeps its first length.",
        map_ops_to_rule(ops.CUMULATIVE, floats.rewrite_reverse_cumulative),
    ),
    build_rule_rewrite(
        "short_add_n",
        "AddN in parts of seven, since a WebGPU shader binds at most eight buffers.",
        {"AddN": decompositions.split_add_n},
    ),
    build_rule_rewrite(
        "integer_negation",
        "0 - x for Neg, since wasm negates integers as floats.",
        {"Neg": integers.negate_by_subtraction},
    ),
    build_rule_rewrite(
        "integer_division",
        "A corrected quotient, since wasm divides integers as floats.",
        map_ops_to_rule(("FloorDiv", "FloorMod"), integers.fix_integer_division),
    ),
    build_rule_rewrite(
        "booleans_as_integers",
        "Booleans moved as int32, since wasm mistakes their width and WebGPU cannot scatter them.",
        {
            **map_ops_to_rule(integers.DATA_OPERAND_INDICES, integers.cast_booleans_to_integers),
            "Cast": integers.cast_by_comparing,
        },
    ),
    build_rule_rewrite(
        "transpose_as_floats",
        "Integers transposed as true floats, since WebGPU's Transpose takes no others past rank 2.",
        {"Transpose": integers.transpose_as_floats, "Cast": integers.floor_after_cast},
    ),
    build_rule_rewrite(
        "strided_slice_by_gather",
        "A gather for a strided slice of integers or booleans, whose result wasm calls floats.",
        {"StridedSlice": indexing.strided_slice_by_gathering},
    ),
    build_rule_rewrite(
        "unbatched_gather",
        "GatherNd by row and column, since wasm's GatherV2 mixes up its batches.",
        {"GatherV2": indexing.gather_without_batches},
    ),
    build_rule_rewrite(
        "pow_special_cases",
        "A selection after Pow, which gives NaN for 1 to the power of NaN and similar inputs.",
        {"Pow": floats.fix_pow_special_cases},
    ),
    build_rule_rewrite(
        "round_by_floor",
        "Floor and comparisons for Round, so that halves do not depend on the backend.",
        {"Round": floats.round_by_floor},
    ),
    build_rule_rewrite(
        "extreme_keeps_nan",
        "A Maximum or Minimum that keeps a NaN in its second operand, which wasm's drops.",
        map_ops_to_rule(("Maximum", "Minimum"), floats.propagate_nan_in_min_max),
    ),
    build_rule_rewrite(
        "extreme_past_1e20",
        "A second reduction of scaled values, since WebGL's Max and Min start from 1e20 in size.",
        map_ops_to_rule(("Max", "Min"), floats.fix_min_max_beyond_1e20),
    ),
    build_rule_rewrite(
        "first_extreme",
        "The lowest index of the extremum, since ArgMax skips NaN and may take any of a tie.",
        map_ops_to_rule(ops.ARG_REDUCTIONS, floats.select_first_extreme_index),
    ),
)

_FUNCTION_REWRITES = (
    functions.build_function_rewrite(
        "branch_argument",
        "An unused argument for a branch, since tfjs cannot load a function that has none.",
        functions.add_unused_argument,
    ),
    functions.build_function_rewrite(
        "results_through_nodes",
        "A node for each result of a function, since tfjs drops a constant or a second result.",
        functions.wrap_results_in_identity,
    ),
    functions.build_function_rewrite(
        "top_k_indices",
        "TopKV2's indices by their number, since in a function tfjs would take its values.",
        functions.fix_top_k_indices_port,
    ),
    functions.build_function_rewrite(
        "keep_list_items",
        "A loop that returns what it puts into a list, since tfjs would free that.",
        functions.keep_list_items,
    ),
)

_GENERAL_REWRITES = (
    build_rule_rewrite(
        "unfuse",
        "Separate nodes for the steps of a fused one.",
        map_ops_to_rule(ops.FUSED, fusions.unfuse),
    ),
    build_rule_rewrite(
        "fold_constant",
        "The stored result of a node that depends only on constants.",
        map_ops_to_rule(ops.PURE - ops.PASS_THROUGH, weights.fold_constant),
    ),
    build_rule_rewrite(
        "decompose", "The op decomposed into simpler ones.", decompositions.DECOMPOSITIONS
    ),
    build_rule_rewrite(
        "lower_rank", "The op at a lower rank, between reshapes.", ranks.build_rank_rules(2)
    ),
    build_rule_rewrite(
        "explicit_transposes",
        "A matrix product whose operands are transposed by separate nodes.",
        map_ops_to_rule(ops.MATMULS, matmul.make_transposes_explicit),
    ),
    build_rule_rewrite(
        "window_by_slices",
        "A convolution or a pooling as one strided slice for each position in its window.",
        {
            **map_ops_to_rule(_CONVOLUTIONS, convolution.convolution_to_matmuls),
            **map_ops_to_rule(ops.POOLS, convolution.pooling_to_slices),
        },
    ),
    Rewrite(
        "dequantise", "A quantized weight stored as it is decoded.", weights.dequantize_weights
    ),
)

# The lowering avoids the known bugs itself, but the converter's optimizer reintroduces the patterns
# that these rewrites remove.
_POST_CONVERSION_NAMES = ("unfuse_unportable", "short_add_n", "integer_negation")
POST_CONVERSION_REWRITES = (
    *_FUNCTION_REWRITES,
    *(rewrite for rewrite in _KNOWN_BUG_REWRITES if rewrite.name in _POST_CONVERSION_NAMES),
)

REGISTRY = RewriteRegistry(
    read=model.read_graph_model,
    write=model.write_graph_model,
    rewrites=(*_KNOWN_BUG_REWRITES, *_FUNCTION_REWRITES, *_GENERAL_REWRITES),
    restore=Rewrite(
        "restore_weight",
        "A weight kept in float32, as it was before quantizing.",
        weights.restore_weights,
    ),
    list_float_weights=weights.list_float_weights,
    get_quantized_weights=weights.get_quantized_weights,
    replace_stored_values=weights.replace_stored_values,
)
