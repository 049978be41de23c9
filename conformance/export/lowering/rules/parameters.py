"""The parameters that each rule accepts: those that it reads, and those that affect no value."""

from collections.abc import Iterable

from conformance.export.lowering.dtypes import LoweringError

# Array placement and TPU accuracy, which any primitive may specify.
_COMMON_PARAMETERS = "accuracy out_sharding sharding"
_SCATTER_PARAMETERS = (
    "dimension_numbers indices_are_sorted mode unique_indices update_consts update_jaxpr"
)
_WINDOW_PARAMETERS = "base_dilation padding window_dilation window_dimensions window_strides"
_KNOWN_PARAMETERS = {
    "approx_top_k": "aggregate_to_topk is_max_k k recall_target reduction_dimension "
    "reduction_input_size_override",
    "bitcast_convert_type": "new_dtype",
    "broadcast_in_dim": "broadcast_dimensions shape",
    "concatenate": "dimension",
    "cond": "branches branches_platforms linear",
    "conj": "_input_dtype input_dtype",
    "conv_general_dilated": "batch_group_count dimension_numbers feature_group_count lhs_dilation "
    "padding precision preferred_element_type rhs_dilation window_strides",
    "convert_element_type": "new_dtype weak_type",
    "custom_linear_solve": "const_lengths jaxprs",
    "device_put": "copy_semantics devices srcs",
    "dim_as_value": "dim",
    "dot_general": "dimension_numbers out_type precision preferred_element_type",
    "dynamic_slice": "slice_sizes",
    "empty": "dtype shape",
    "empty2": "dtype memory_space",
    "fft": "fft_lengths fft_type",
    "gather": "dimension_numbers fill_value indices_are_sorted mode slice_sizes unique_indices",
    "integer_pow": "y",
    "iota": "dimension dtype shape",
    "iota_2x32_shape": "shape",
    "lu_pivots_to_permutation": "permutation_size",
    "mul": "out_dtype",
    "name": "name",
    "pad": "padding_config",
    "platform_index": "has_default platforms",
    "polynomial": "unroll",
    "random_bits": "bit_width num_streams shape",
    "random_gamma": "log_space",
    "random_poisson": "dtype",
    "random_seed": "impl",
    "random_split": "shape",
    "random_wrap": "impl",
    "reduce": "computation dimensions jaxpr",
    "reduce_precision": "exponent_bits mantissa_bits",
    "reduce_window": f"{_WINDOW_PARAMETERS} consts jaxpr",
    "reshape": "dimensions new_sizes",
    "rev": "dimensions",
    "round": "rounding_method",
    "scan": "_split_transpose ft_in ft_out jaxpr length linear num_carry num_consts reverse unroll",
    "sharding_constraint": "context_mesh layout resource_env unconstrained_dims",
    "slice": "limit_indices start_indices strides",
    "sort": "dimension is_stable num_keys",
    "split": "axis sizes",
    "squeeze": "dimensions",
    "tile": "reps",
    "top_k": "axis is_stable k",
    "transpose": "permutation",
    "triangular_solve": "conjugate_a left_side lower transpose_a unit_diagonal",
    "while": "body_jaxpr body_nconsts cond_jaxpr cond_nconsts",
    **dict.fromkeys(("argmax", "argmin"), "axes index_dtype"),
    **dict.fromkeys(("stack", "unstack"), "axis"),
    **{f"cum{op}": "axis reverse" for op in ("logsumexp", "max", "min", "prod", "sum")},
    **{f"reduce_{op}": "axes" for op in ("and", "max", "min", "or", "prod", "sum", "xor")},
    **{f"reduce_window_{op}": _WINDOW_PARAMETERS for op in ("max", "min", "sum")},
    **{f"scatter{op}": _SCATTER_PARAMETERS for op in ("", "-add", "-max", "-min", "-mul", "-sub")},
    **{f"select_and_{op}_add": f"{_WINDOW_PARAMETERS} select_prim" for op in ("gather", "scatter")},
}


def check_parameters(primitive: str, names: Iterable[str]) -> None:
    """Reject unknown parameter `names`: a newer JAX may add one that changes the result."""
    known = f"{_COMMON_PARAMETERS} {_KNOWN_PARAMETERS.get(primitive, '')}".split()
    unknown = sorted(set(names) - set(known))
    if unknown:
        raise LoweringError(
            f"its rule does not know the parameter {', '.join(unknown)}; "
            "use an older JAX, or a newer release of this package"
        )
