// The device adapter for tfjs's WebGL backend.

import { ClassifiedError, DeviceReportedError } from "./calls.mjs";

const CONTEXT_LOST_ERROR = new ClassifiedError("crashed", "the WebGL context was lost");
const LIMIT_NAMES = [
  "MAX_TEXTURE_SIZE",
  "MAX_RENDERBUFFER_SIZE",
  "MAX_TEXTURE_IMAGE_UNITS",
  "MAX_FRAGMENT_UNIFORM_VECTORS",
];

export function createWebGlDevice(tf) {
  const backend = tf.backend();
  const { gl } = backend.gpgpu;
  const deviceMaxSize = gl.getParameter(gl.MAX_TEXTURE_SIZE);
  const configuredMaxSize = tf.env().getNumber("WEBGL_MAX_TEXTURE_SIZE");
  if (configuredMaxSize > deviceMaxSize) {
    // tfjs would accept the flag, and large tensors would read back as zeros.
    const message = `WEBGL_MAX_TEXTURE_SIZE is ${configuredMaxSize}, past this device's ${deviceMaxSize}`;
    throw new ClassifiedError("usage", message);
  }
  // A read from a lost context never settles, so every task races against this promise.
  const contextLost = new Promise((_, reject) => {
    gl.canvas.addEventListener("webglcontextlost", () => reject(CONTEXT_LOST_ERROR));
  });
  contextLost.catch(() => {});
  // Called by device.mjs.
  globalThis.isContextLost = () => gl.isContextLost();

  return {
    describe() {
      const rendererInfo = gl.getExtension("WEBGL_debug_renderer_info");
      return {
        renderer: gl.getParameter(rendererInfo?.UNMASKED_RENDERER_WEBGL ?? gl.RENDERER),
        precision: tf.env().getBool("WEBGL_RENDER_FLOAT32_ENABLED") ? "float32" : "f16-textures",
        details: {
          webgl: tf.env().getNumber("WEBGL_VERSION"),
          max_texture_size: configuredMaxSize,
          limits: Object.fromEntries(LIMIT_NAMES.map((name) => [name, gl.getParameter(gl[name])])),
        },
      };
    },

    // Uses a custom shader: tf.clone makes no draw call, and any built-in kernel may be the one under test.
    copyTensor(tensor) {
      const userCode = "void main() { setOutput(getAAtOutCoords()); }";
      const program = { variableNames: ["A"], outputShape: tensor.shape, userCode };
      const { dataId, shape, dtype } = backend.runWebGLProgram(program, [tensor], "float32");
      // Old releases lack makeTensorFromTensorInfo.
      return tf.engine().makeTensorFromDataId(dataId, shape, dtype);
    },

    // Return a function that stops recording and returns the distinct texture layouts that shaders used.
    recordTextures() {
      const layoutsByJson = new Map();
      const originalMethod = backend.runWebGLProgram;
      backend.runWebGLProgram = function (program, inputs, ...otherArgs) {
        const output = originalMethod.call(this, program, inputs, ...otherArgs);
        for (const { dataId, shape } of [...inputs, output]) {
          const { texture, texShape, isPacked } = backend.texData.get(dataId) ?? {};
          if (!texture) continue;
          const layout = { shape, texture: texShape, packed: Boolean(isPacked) };
          layoutsByJson.set(JSON.stringify(layout), layout);
        }
        return output;
      };
      return () => {
        backend.runWebGLProgram = originalMethod;
        return [...layoutsByJson.values()];
      };
    },

    // Run `task`, and throw if the context is lost or WebGL reports an error.
    async runGuarded(task) {
      let result;
      try {
        result = await Promise.race([task(), contextLost]);
      } catch (error) {
        throw gl.isContextLost() ? CONTEXT_LOST_ERROR : error;
      }
      if (gl.isContextLost()) throw CONTEXT_LOST_ERROR;
      // A failed draw call does not throw, and leaves the texture's previous contents.
      const errorCode = gl.getError();
      if (errorCode === gl.NO_ERROR) return result;
      throw new DeviceReportedError(`WebGL reported error 0x${errorCode.toString(16)}`, result);
    },
  };
}
