// Starting onnxruntime-web, and running the model's graphs in it.

/** @import { RunGraph } from "./sampler.js" */

/**
 * Return a function that runs a graph. Each graph takes from the feeds those that it has inputs for.
 * @param {ToWorker & {kind: "start"}} message
 * @returns {Promise<RunGraph>}
 */
export async function startRuntime({ backend, runtime, files: { weights, ...graphs } }) {
  const [module, binary, data] = await Promise.all([...runtime, weights].map(unpacked));
  /** @type {typeof import("onnxruntime-common")} */
  const ort = await import(URL.createObjectURL(new Blob([module], { type: "text/javascript" })));
  ort.env.wasm.wasmBinary = binary;
  ort.env.wasm.numThreads = 1; // more would need headers that a file on a disk cannot have

  /** @type {Record<string, import("onnxruntime-common").InferenceSession>} */
  const sessions = {};
  for (const [name, graph] of Object.entries(graphs)) {
    sessions[name] = await ort.InferenceSession.create(await unpacked(graph), {
      executionProviders: [backend],
      externalData: [{ path: "weights", data }],
      logSeverityLevel: 3, // errors only
    });
  }

  return async (graph, feeds) => {
    const tensors = sessions[graph].inputMetadata.map((input) => {
      if (!input.isTensor) throw new Error(`The model's input ${input.name} is no tensor.`);
      const value = feeds[input.name];
      const data = value instanceof Float32Array ? value : [value];
      return [input.name, new ort.Tensor(input.type, /** @type {Float32Array} */ (data), input.shape.map(Number))];
    });
    const { clean } = await sessions[graph].run(Object.fromEntries(tensors));
    return /** @type {Planes} */ (clean.data);
  };
}

/** @param {Packed} file */
async function unpacked(file) {
  try {
    if ("url" in file) {
      const response = await fetch(file.url, { integrity: file.integrity, referrerPolicy: "no-referrer" });
      return await response.arrayBuffer();
    }
    const gzip = new Blob(file.parts.map(fromBase64));
    return await new Response(gzip.stream().pipeThrough(new DecompressionStream("gzip"))).arrayBuffer();
  } catch {
    // The names tell the page that another backend would do no better.
    if (!("url" in file)) throw new DOMException("A file of the model is damaged. Get a new copy of it.", "DataError");
    const fault = `The page could not download its runtime from ${new URL(file.url).host}, or got a changed copy.`;
    throw new DOMException(`${fault} Check your connection, and try again.`, "NetworkError");
  }
}

/** @param {string} text */
function fromBase64(text) {
  const binary = atob(text);
  const bytes = new Uint8Array(binary.length);
  for (let place = 0; place < bytes.length; place++) bytes[place] = binary.charCodeAt(place);
  return bytes;
}
