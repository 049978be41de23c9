// The page of the hand-written baselines. It transfers tensors as raw bytes and validates nothing.

tf.wasm.setWasmPaths("/tfjs/tfjs-backend-wasm/dist/");

let loaded = {};

export async function predict(backend, modelUrl, inputShape) {
  if (loaded.backend !== backend || loaded.modelUrl !== modelUrl) {
    loaded.model?.dispose();
    await tf.setBackend(backend);
    loaded = { backend, modelUrl, model: await tf.loadGraphModel(modelUrl) };
  }
  const { model } = loaded;
  const inputBytes = inputShape && (await (await fetch("/input")).arrayBuffer());
  const output = model.predict(inputShape ? tf.tensor(new Float32Array(inputBytes), inputShape) : []);
  await fetch("/output", { method: "POST", body: new Blob([await output.data()]) });
  output.dispose();
}

globalThis.predict = (args) => predict(...args);
