// An app that uses a self-test's module. It runs on the listing of the directory's library/.
async ({ options, faultScript, callCount }) => {
  const files = [...document.links].map((link) => link.href);
  const { chooseBackend } = await import("../selftest.mjs");
  const ort = files.findLast((url) => /\/ort\.\w+\.min\.mjs$/.test(url));
  if (ort) return chooseBackend(await import(ort), options);

  // The core comes last in the listing, and must be loaded first.
  for (const src of files.filter((url) => /\/tf[.-].*\.js$/.test(url)).reverse()) {
    await new Promise((onload) => document.head.append(Object.assign(document.createElement("script"), { src, onload })));
  }
  if (faultScript) new Function(faultScript)();
  await tf.setBackend("cpu");
  const appTensor = tf.tensor([1, 2, 3]);
  const initialTensorCount = tf.memory().numTensors;
  const choices = await Promise.all(Array.from({ length: callCount }, () => chooseBackend(tf, options)));
  const chosenBackends = choices.map(({ backend }) => backend);
  const leakedTensorCount = tf.memory().numTensors - initialTensorCount;
  return { ...choices[0], chosenBackends, leakedTensorCount, activeBackend: tf.getBackend(), negatedAppTensor: [...(await tf.neg(appTensor).data())] };
};
