delete globalThis.Float16Array;
