"""Functions that the tests call in a worker that has JAX and TensorFlow."""

import functools
import importlib
import warnings

import jax
import jax.numpy as jnp
import numpy as np

from conformance.export.equations import build_equation_graph
from conformance.export.lowering import convert_jax
from conformance.formats.litert import export_lowering as to_litert
from conformance.formats.tfjs import convert_jax as convert
from conformance.reference import evaluate
from conformance.reference.naming import derive_input_names, derive_output_names
from tests.integration.lowering.programs import DynamicProgram


@functools.cache
def _build_program(program):
    """Return the named `program`, and its function with the signature that convert_jax expects."""
    module, name = program.split(".")
    definition = getattr(
        importlib.import_module(f"tests.integration.lowering.programs.{module}"), name
    )()
    if not isinstance(definition, DynamicProgram):
        definition = DynamicProgram(definition[0], None, [definition[1]])
    return definition, lambda _params, *arguments: definition.fn(*arguments)


def _get_signatures(definition):
    def get_signature(*arrays):
        sizes = zip(*(array.shape for array in arrays), strict=True)
        return tuple(
            axis_sizes[0] if len(set(axis_sizes)) == 1 else None for axis_sizes in sizes
        ), arrays[0].dtype

    return jax.tree.map(get_signature, *definition.samples)


def export_program(program, model_directory):
    definition, apply_fn = _build_program(program)
    options = {"polymorphic_shapes": definition.polymorphic_shapes, "model_dir": model_directory}
    convert_jax(apply_fn, {}, input_signatures=_get_signatures(definition), **options)


def export_to_litert(program, model_directory):
    definition, apply_fn = _build_program(program)
    signatures, tree = jax.tree.flatten(
        tuple(_get_signatures(definition)), is_leaf=convert._is_signature
    )
    specs = convert._build_input_specs(
        signatures, convert._broadcast_shapes_to_leaves(definition.polymorphic_shapes, tree)
    )

    def flat_function(*leaves):
        return jax.tree.leaves(definition.fn(*tree.unflatten(leaves)))

    inputs = derive_input_names(apply_fn, (None, *tree.unflatten(specs)))
    outputs = derive_output_names(jax.eval_shape(definition.fn, *tree.unflatten(specs)), inputs)
    to_litert.write_model(
        flat_function, dict(zip(inputs, specs, strict=True)), outputs, model_directory
    )


def compute_samples(program):
    """Return the inputs and JAX's outputs for each argument set of `program`."""
    definition, apply_fn = _build_program(program)
    return [_compute_sample(apply_fn, arguments) for arguments in definition.samples]


def _compute_sample(apply_fn, arguments):
    names = derive_input_names(apply_fn, (None, *arguments))
    with jax.disable_jit():
        results = apply_fn(None, *jax.tree.map(jnp.asarray, arguments))
    outputs = zip(derive_output_names(results, names), jax.tree.leaves(results), strict=True)
    return {
        "inputs": dict(zip(names, map(np.asarray, jax.tree.leaves(arguments)), strict=True)),
        "expected": {name: np.asarray(jnp.asarray(array)) for name, array in outputs},
    }


def analyze_case(file, attribute):
    """Return a case's only output, its noise, and its value from the statements of `explain`."""
    case = {"file": file, "attribute": attribute, "sizes": {}}
    sample = evaluate.compute_reference(case, 0, "normal", None, {})
    noise_report = evaluate.compute_noise(case, sample["inputs"], sample["expected"], "float32")
    description = build_equation_graph(case, sample["inputs"])
    computed_names = {name for node in description["nodes"] for name in node["outputs"]}
    namespace = {name: x for name, x in description["values"].items() if name not in computed_names}
    namespace |= {"jax": jax, "jnp": jnp, "lax": jax.lax, "np": np}
    for node in description["nodes"]:
        exec("\n".join([*node["imports"], *node["definitions"], node["statement"]]), namespace)
    return {
        "reference": sample["expected"]["output_0"],
        "noise": noise_report["outputs"]["output_0"]["noise"],
        "rebuilt": np.asarray(namespace[description["outputs"][0]]),
        "sources": {node["op"]: node["source"] for node in description["nodes"]},
    }


def run_script(source, file, model_directory):
    """Run a user's script, with MODEL_DIR set to `model_directory`. Return its warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        exec(compile(source, file, "exec"), {"MODEL_DIR": model_directory})
    return [str(warning.message) for warning in caught if warning.filename == file]
