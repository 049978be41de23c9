// Measures a model's load time and run times.

export class Stopwatch {
  #durationsInSeconds = [];

  /** Run `task` and record its duration. The first task must be the load, and each later one a run. */
  async measure(task) {
    const startTime = performance.now();
    const result = await task();
    this.#durationsInSeconds.push((performance.now() - startTime) / 1000);
    return result;
  }

  /** Return the durations under the field names of the Python class Execution. */
  getTimings() {
    const [loadSeconds, ...runSeconds] = this.#durationsInSeconds;
    return { load_seconds: loadSeconds, first_seconds: runSeconds[0], seconds: runSeconds.at(-1) };
  }
}
