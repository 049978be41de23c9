"""A job's exports, which are read from the cache or else created and cached."""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from conformance.cases import CaseInfo
from conformance.errors import StepError
from conformance.formats.registry import FORMATS, get_exporter
from conformance.io.access import compute_file_digest
from conformance.session.executor import CaseCall, Executor
from conformance.storage.export_cache import compute_cache_key, compute_exporter_digest, open_cache
from conformance.toolchains.toolchain import Toolchain

# Returns the digests of a case, or None if its exports must not be cached.
FingerprintProvider = Callable[[], dict[str, str] | None]


class Exports:
    """The exports of one session, with the origin of each."""

    def __init__(self, executor: Executor, *, no_cache: bool) -> None:
        self._executor = executor
        self._cache = open_cache(no_cache)
        # The origin of each export: "made" or "cached".
        self.origins: list[str] = []

    def install_exporters(
        self, toolchain: Toolchain, formats: Iterable[str], cases: Sequence[CaseInfo]
    ) -> None:
        """Install the exporters, and start those that these cases are likely to need."""
        source_digests = sorted({compute_file_digest(case.file) or "" for case in cases})
        for export_target in dict.fromkeys(formats):
            if not FORMATS[export_target].exporting.exporter:
                continue
            can_predict_need = bool(cases) or not self._cache
            start = can_predict_need and not self._check_and_mark_seen(
                toolchain, export_target, source_digests
            )
            with contextlib.suppress(StepError):
                self._executor.install_exporter(toolchain, export_target, start=start)

    def _check_and_mark_seen(
        self, toolchain: Toolchain, export_target: str, source_digests: list[str]
    ) -> bool:
        key = _compute_export_key(toolchain, export_target, source_digests)
        return bool(self._cache and toolchain.identity and self._cache.check_and_mark_seen(key))

    def uses_cache(self, toolchain: Toolchain) -> bool:
        """Return whether the exports of `toolchain` go through the cache."""
        return bool(self._cache and toolchain.identity)

    def fetch_or_export(
        self,
        call: CaseCall,
        export_target: str,
        inputs: list[str],
        fingerprint: FingerprintProvider,
        directory: Path,
    ) -> Any:
        """Export into the empty `directory`, and return the model's input and output names."""
        cache = self._cache
        toolchain = call.toolchain
        digests = fingerprint() if self.uses_cache(toolchain) else None
        key = _compute_export_key(
            toolchain,
            export_target,
            inputs,
            call.arguments["outputs"],
            call.arguments["dynamic"],
            digests,
        )
        names = cache.fetch(key, directory) if cache and digests else None
        if names:
            self.origins.append("cached")
            return names
        exporter_arguments = {
            "exporter": get_exporter(export_target, toolchain).module,
            "fingerprinted": bool(digests),
        }
        names = self._executor.export(
            replace(call, arguments=call.arguments | exporter_arguments), export_target, directory
        )
        self.origins.append("made")
        if cache and digests and names["content"] == digests["content"]:
            cache.store(key, directory, names)
        return names


def _compute_export_key(toolchain: Toolchain, export_target: str, *parts: object) -> str:
    return compute_cache_key(
        compute_exporter_digest(get_exporter(export_target, toolchain).module),
        toolchain.identity,
        export_target,
        *parts,
    )
