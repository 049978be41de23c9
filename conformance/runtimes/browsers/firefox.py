"""Headless Firefox, with a new profile for each launch."""

import json
from pathlib import Path

from conformance.runtimes.browsers.local import LocalBrowser
from conformance.toolchains.installers.browsers import list_lavapipe_manifests
from conformance.workers.processes import run_tool

_GRAPHICS_PREFERENCES = {
    "webgl.force-enabled": True,
    "webgl.sanitize-unmasked-renderer": False,
    "dom.webgpu.enabled": True,
    "gfx.webgpu.ignore-blocklist": True,
}
# Disable the network requests that Firefox makes at startup.
_OFFLINE_PREFERENCES = {
    "app.normandy.enabled": False,
    "app.update.disabledForTesting": True,
    "browser.aboutwelcome.enabled": False,
    "browser.discovery.enabled": False,
    "browser.newtab.preload": False,
    "browser.newtabpage.enabled": False,
    "browser.newtabpage.activity-stream.feeds.system.topsites": False,
    "browser.newtabpage.activity-stream.feeds.system.topstories": False,
    "browser.newtabpage.activity-stream.showSponsored": False,
    "browser.newtabpage.activity-stream.showSponsoredTopSites": False,
    "browser.preonboarding.enabled": False,
    "browser.region.network.url": "",
    "browser.region.update.enabled": False,
    "browser.safebrowsing.blockedURIs.enabled": False,
    "browser.safebrowsing.downloads.enabled": False,
    "browser.safebrowsing.malware.enabled": False,
    "browser.safebrowsing.phishing.enabled": False,
    "browser.safebrowsing.update.enabled": False,
    "browser.search.update": False,
    "browser.shell.checkDefaultBrowser": False,
    "browser.startup.homepage_override.mstone": "ignore",
    "browser.topsites.contile.enabled": False,
    "browser.urlbar.merino.endpointURL": "",
    "datareporting.healthreport.uploadEnabled": False,
    "datareporting.policy.dataSubmissionEnabled": False,
    "datareporting.usage.uploadEnabled": False,
    "dom.push.connection.enabled": False,
    "extensions.getAddons.cache.enabled": False,
    "extensions.systemAddon.update.enabled": False,
    "extensions.update.enabled": False,
    "media.gmp-manager.updateEnabled": False,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "network.dns.disablePrefetch": True,
    "network.http.speculative-parallel-limit": 0,
    "network.trr.mode": 5,
    "services.settings.server": "data:,#remote-settings-dummy/v1",
    "telemetry.fog.test.localhost_port": -1,
    "toolkit.telemetry.server": "",
}
_PROCESS_PREFERENCES = {
    # Only the harness's timeout applies.
    "dom.max_script_run_time": 0,
    "dom.ipc.processPrelaunch.enabled": False,
}
_ENVIRONMENT_VARIABLES = {
    "MOZ_CRASHREPORTER_DISABLE": "1",
    # A release build honors services.settings.server only if this is set.
    "MOZ_REMOTE_SETTINGS_DEVTOOLS": "1",
    "MOZ_WEBGL_FORCE_EGL": "1",
}


class Firefox(LocalBrowser):
    """Uses Mesa's llvmpipe for WebGL and lavapipe for WebGPU, unless the driver is hardware."""

    name = "firefox"

    def get_versions(self) -> dict[str, str]:
        def query_version() -> str:
            command = [str(self._machine.ensure_browser_executable(self.name)), "--version"]
            return run_tool(command, "run Firefox", timeout=60).strip().rpartition(" ")[2]

        return {
            self.name: self._machine.get_or_compute("firefox version", query_version).removesuffix(
                "esr"
            )
        }

    def _launch(self, url: str, home_directory: Path) -> None:
        profile = home_directory / "profile"
        profile.mkdir()
        preferences = (_GRAPHICS_PREFERENCES | _OFFLINE_PREFERENCES | _PROCESS_PREFERENCES).items()
        lines = (f'user_pref("{name}", {json.dumps(value)});\n' for name, value in preferences)
        (profile / "user.js").write_text("".join(lines))
        variables = dict(_ENVIRONMENT_VARIABLES)
        if not self._is_on_hardware:
            # Without lavapipe, disable WebGPU instead of falling back to the hardware driver.
            variables["VK_ICD_FILENAMES"] = ":".join(map(str, list_lavapipe_manifests())) or "none"
        executable = self._machine.ensure_browser_executable(self.name)
        self._spawn_process(
            [executable, "--headless", "--no-remote", "--profile", profile, url], variables
        )
