// A browser with WebAssembly disabled, as in a lockdown mode.
delete globalThis.WebAssembly;
