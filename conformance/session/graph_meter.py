"""Measuring a model's noise by running copies of its graph on a baseline runtime."""

import contextlib
import pickle
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np

from conformance.artifacts import Array, Artifact, Tensors, is_inexact
from conformance.compare.chunks import to_double_precision
from conformance.compare.draw_statistics import DrawStatistics
from conformance.compare.noise import NOISE_DRAW_COUNT, NoiseByOutput
from conformance.compare.noise_source import (
    NO_NOISE_SOURCE,
    NoiseSource,
    compute_noise_level,
    find_noise_source,
)
from conformance.config.runtime_matrix import build_default_config
from conformance.errors import StepError
from conformance.formats.interface import NoiseSupport
from conformance.formats.models import read_model
from conformance.formats.registry import FORMATS, get_runtime_spec
from conformance.graph.editing import SEED_INPUT, CutModels
from conformance.graph.quantization import move_by_one_step
from conformance.graph.random_errors import MAX_MULTIPLIER
from conformance.io.noise import compute_sample_digest
from conformance.runtimes.protocol import RuntimeConfig
from conformance.session.model_slot import ModelSlot, write_derived_model
from conformance.session.session import Session
from conformance.stage_log import log_stage
from conformance.toolchains.toolchain import Toolchain, get_default_toolchain_name

Value = TypeVar("Value")
# The samples of one batch share each load of perturbed weights. Their statistics stay in memory.
_MAX_BATCH_BYTES = 16 << 20
# A baseline that is further from the expected outputs than this, relative to their peak, is
# replaced by one that is _FAULT_RATIO times closer.
_MAX_UNSUSPICIOUS_ERROR = 0.05
_FAULT_RATIO = 10


@dataclass(frozen=True)
class SessionGraphMeter:
    """The GraphMeter of a session. It runs on this machine, and keeps its results on disk."""

    session: Session
    # Used if it has the baseline runtime.
    toolchain: Toolchain | None

    def measure_rounding(
        self,
        model: Artifact,
        feed: Tensors,
        expected: Tensors,
        rounding_modes: Collection[str],
        draw_count: int,
    ) -> NoiseByOutput:
        get_or_compute = self.session.machine.get_or_compute
        key = (frozenset(rounding_modes), *_get_sample_key(model, feed))
        runtimes = get_or_compute(
            ("baselines", *key, compute_sample_digest({}, expected)),
            partial(self._order_baselines, model, feed, expected, rounding_modes),
        )

        def measure() -> Path:
            run_draws = partial(self._run_draws, runtimes, model, feed, rounding_modes)
            return self._store(run_draws(draw_count, _summarize_draws))

        return self._load(get_or_compute(("rounding", *key, runtimes, draw_count), measure))

    def measure_weight_noise(self, model: Artifact, feed: Tensors) -> NoiseByOutput:
        def measure() -> Path:
            (noise,) = self._measure_weight_batch(model, [feed])
            return self._store(noise)

        key = _get_weight_noise_key(model, feed)
        return self._load(self.session.machine.get_or_compute(key, measure))

    def prefetch_weight_noise(
        self, model: Artifact, samples: Iterable[tuple[Tensors, Tensors]]
    ) -> None:
        """Measure the weights' noise for many feeds and their expected outputs, on few loads."""
        for feeds in _split_into_batches(samples):
            for feed, noise in zip(feeds, self._measure_weight_batch(model, feeds), strict=True):
                key = _get_weight_noise_key(model, feed)
                self.session.machine.get_or_compute(key, partial(self._store, noise))

    def find_noise_source(
        self, model: Artifact, feed: Tensors, rounding_modes: Collection[str], output: str
    ) -> str | None:
        # It needs every intermediate tensor, so only the first such sample is examined.
        key = ("noise sources", frozenset(rounding_modes), _get_model_key(model))
        find_sources = partial(self._find_noise_sources, model, feed, rounding_modes)
        return self.session.machine.get_or_compute(key, find_sources)[output].op

    def cut_at_activations(self, model: Artifact) -> CutModels:
        def write_models() -> CutModels:
            cut_model = _get_support(model).cut_at_activations
            assert cut_model is not None
            directory = self.session.create_scratch_directory()
            return write_derived_model(partial(cut_model, model), directory)

        return self.session.machine.get_or_compute(("cuts", _get_model_key(model)), write_models)

    def run_on_baseline(self, model: Artifact, feed: Tensors) -> Tensors:
        def run_model(slot: ModelSlot) -> Tensors:
            with slot.open_model(_get_model_key(model), lambda _: model) as run:
                return run(feed)

        return self._run_in_first_slot("nodes", _get_support(model).runtimes, run_model)

    def _order_baselines(
        self, model: Artifact, feed: Tensors, expected: Tensors, rounding_modes: Collection[str]
    ) -> tuple[str, ...]:
        """Return the runtimes to measure on. The noise of one that has a fault would be wrong."""
        first, *others = runtimes = _get_support(model).runtimes

        def compute_error(runtime: str) -> float:
            with contextlib.suppress(StepError):
                draw = self._run_draws([runtime], model, feed, rounding_modes, 1, next)
                errors = (_compute_deviation(draw[name], x) for name, x in expected.items())
                return max(errors, default=0)
            return 1

        if not others or (first_error := compute_error(first)) < _MAX_UNSUSPICIOUS_ERROR:
            return runtimes
        closer = (name for name in others if _FAULT_RATIO * compute_error(name) < first_error)
        return tuple(dict.fromkeys([next(closer, first), *runtimes]))

    def _run_draws(
        self,
        runtimes: Sequence[str],
        model: Artifact,
        feed: Tensors,
        rounding_modes: Collection[str],
        draw_count: int,
        summarize: Callable[[Iterator[Tensors]], Value],
    ) -> Value:
        support = _get_support(model)
        write_model = partial(support.instrument, model, rounding_modes)
        seeds = np.random.default_rng(0).uniform(1, MAX_MULTIPLIER, draw_count).astype(np.float32)

        def run_draws(slot: ModelSlot) -> Value:
            with slot.open_model(_get_model_key(model), write_model) as run:
                return summarize(run(feed | {SEED_INPUT: np.asarray(seed)}) for seed in seeds)

        with log_stage("noise", f"{model.path.name}, {draw_count} draws"):
            instance = "+".join(["noise", *sorted(rounding_modes)])
            return self._run_in_first_slot(instance, runtimes, run_draws)

    def _measure_weight_batch(
        self, model: Artifact, feeds: Sequence[Tensors]
    ) -> list[NoiseByOutput]:
        support = _get_support(model)

        def run_draws(slot: ModelSlot) -> list[NoiseByOutput]:
            statistics: list[dict[str, DrawStatistics]] = [{} for _ in feeds]
            for draw in range(NOISE_DRAW_COUNT):
                write_model = partial(support.map_weights, model, _create_perturbation(draw))
                with slot.open_model((_get_model_key(model), draw), write_model) as run:
                    for feed, feed_statistics in zip(feeds, statistics, strict=True):
                        _add_draw(feed_statistics, run(_perturb_16_bit_inputs(feed, draw)))
            slot.close()
            return list(map(_to_noise, statistics))

        with log_stage("noise", f"the weights of {model.path.name}"):
            return self._run_in_first_slot("weights", support.weight_runtimes, run_draws)

    def _find_noise_sources(
        self, model: Artifact, feed: Tensors, rounding_modes: Collection[str]
    ) -> dict[str, NoiseSource]:
        create_extractor = FORMATS[model.format].localization.create_extractor
        assert create_extractor is not None
        extractor = create_extractor(model)
        graph = extractor.graph
        values = {extractor.tensors.get(name, name): array for name, array in feed.items()}
        subgraph = graph.build_subgraph(graph.visible_nodes, expose_all_outputs=True)
        write_model = partial(extractor.write, subgraph, values)
        exposed = write_derived_model(write_model, self.session.create_scratch_directory())
        exposed_feed = {name: values[tensor] for tensor, name in exposed.inputs.items()}
        levels = self._run_draws(
            _get_support(model).runtimes,
            read_model(exposed.path),
            exposed_feed,
            rounding_modes,
            NOISE_DRAW_COUNT,
            _compute_levels,
        )
        sources: dict[str, NoiseSource] = {}
        for node in graph.nodes:
            operands = [sources.get(tensor, NO_NOISE_SOURCE) for tensor in node.inputs]
            inherited_level = max((source.level for source in operands), default=0)
            for tensor in node.outputs:
                level = levels.get(exposed.outputs.get(tensor, ""), inherited_level)
                sources[tensor] = find_noise_source(f"{node.op} {node.name}", level, operands)
        return {
            port.name: sources.get(extractor.tensors[port.name], NO_NOISE_SOURCE)
            for port in model.outputs
        }

    def _run_in_first_slot(
        self, instance: str, runtimes: Sequence[str], run: Callable[[ModelSlot], Value]
    ) -> Value:
        """Return the result of `run` on the first of `runtimes` that does not fail."""
        configs = [RuntimeConfig(runtime) for runtime in runtimes]
        # The init script is under test, but it may define an op.
        scripted_configs = (build_default_config(name, self.session.settings) for name in runtimes)
        configs += [replace(config, flags={}) for config in scripted_configs if config.init_script]
        errors = []
        for config in configs:
            try:
                return run(self._get_slot(replace(config, instance=instance)))
            except StepError as error:
                errors.append(error)
        raise errors[0]

    def _get_slot(self, config: RuntimeConfig) -> ModelSlot:
        session = self.session
        machine = session.machine
        if package := get_runtime_spec(config.runtime).package:
            toolchain = None if session.settings.scheduler else self.toolchain
            if not (toolchain and package in toolchain.versions):
                toolchain = machine.ensure_toolchain(get_default_toolchain_name(package))
            config = replace(config, toolchain=toolchain)
        runtime = session.get_local_runtime(config)
        return machine.get_or_compute(
            ("slot", config.label), lambda: ModelSlot(machine.pool, runtime)
        )

    def _store(self, noise: NoiseByOutput) -> Path:
        path = self.session.create_scratch_directory() / "noise.pickle"
        path.write_bytes(pickle.dumps(noise))
        return path

    def _load(self, path: Path) -> NoiseByOutput:
        noise: NoiseByOutput = pickle.loads(path.read_bytes())
        return noise


def _get_support(model: Artifact) -> NoiseSupport:
    load_support = FORMATS[model.format].load_noise_support
    assert load_support is not None
    return load_support()


def _get_model_key(model: Artifact) -> Hashable:
    change_times = tuple(path.stat().st_ctime_ns for path in model.files.values())
    return model.path, change_times, model.signature, tuple(port.name for port in model.outputs)


def _get_sample_key(model: Artifact, feed: Tensors) -> tuple[Hashable, str]:
    return _get_model_key(model), compute_sample_digest(feed, {})


def _get_weight_noise_key(model: Artifact, feed: Tensors) -> Hashable:
    return "weights", *_get_sample_key(model, feed)


def _create_perturbation(draw: int) -> Callable[[Array], Array]:
    return partial(move_by_one_step, draw=draw, random=np.random.default_rng(0))


def _perturb_16_bit_inputs(feed: Tensors, draw: int) -> Tensors:
    perturb = _create_perturbation(draw)
    return {
        name: perturb(array) if is_inexact(array.dtype) and array.itemsize < 4 else array
        for name, array in feed.items()
    }


def _split_into_batches(samples: Iterable[tuple[Tensors, Tensors]]) -> Iterator[list[Tensors]]:
    feeds: list[Tensors] = []
    byte_count = 0
    for feed, expected in samples:
        feeds.append(feed)
        byte_count += sum(array.nbytes for array in (*feed.values(), *expected.values()))
        if byte_count > _MAX_BATCH_BYTES:
            yield feeds
            feeds = []
            byte_count = 0
    if feeds:
        yield feeds


def _add_draw(statistics: dict[str, DrawStatistics], outputs: Tensors) -> None:
    for name, array in outputs.items():
        statistics.setdefault(name, DrawStatistics(array)).add_draw(array)


def _to_noise(statistics: dict[str, DrawStatistics]) -> NoiseByOutput:
    return {name: noise for name, entry in statistics.items() if (noise := entry.to_noise())}


def _summarize_draws(draws: Iterator[Tensors]) -> NoiseByOutput:
    statistics: dict[str, DrawStatistics] = {}
    for outputs in draws:
        _add_draw(statistics, outputs)
    return _to_noise(statistics)


def _compute_levels(draws: Iterator[Tensors]) -> dict[str, float]:
    """Return each numeric tensor's largest relative deviation from the first of `draws`."""
    first_draw = {name: array for name, array in next(draws).items() if array.dtype.kind != "U"}
    levels = dict.fromkeys(first_draw, 0.0)
    for outputs in draws:
        for name, first in first_draw.items():
            levels[name] = max(levels[name], _compute_deviation(outputs[name], first))
    return levels


def _compute_deviation(actual: Array, reference: Array) -> float:
    """Return the largest difference over the peak of `reference`, up to 1."""
    if actual.shape != reference.shape:
        return 1
    with np.errstate(all="ignore"):
        values, reference_values = map(to_double_precision, (actual, reference))
        if (np.isfinite(values) != np.isfinite(reference_values)).any():
            return 1
        return compute_noise_level(values - reference_values, reference)
