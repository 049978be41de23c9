"""The list of all ops that the generator can emit."""

from conformance.fuzzing.generator.ops import (
    control_flow,
    elementwise,
    indexing,
    numerics,
    products,
    reductions,
    shapes,
    transforms,
)

_FAMILIES = (elementwise, shapes, reductions, products, indexing, numerics, control_flow)
_BASE_OPS = [op for family in _FAMILIES for op in family.OPS]
OPS = [*_BASE_OPS, *transforms.make_transformed_ops(_BASE_OPS)]
