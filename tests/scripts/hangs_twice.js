// Hangs on the first two runs of any model. Each run is a new process, so a file counts them.
const fs = await import("node:fs");
const counterFile = process.env.HANG_COUNTER_FILE;
const execute = tf.GraphModel.prototype.execute;
tf.GraphModel.prototype.execute = function (...args) {
  fs.appendFileSync(counterFile, "x");
  while (fs.statSync(counterFile).size <= 2);
  return execute.apply(this, args);
};
