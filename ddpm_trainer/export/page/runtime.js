// Starting onnxruntime-web, and running the model's graphs in it.

/** @import { RunGraph } from "./sampler.js" */

const TOLERANCE = 0.004; // half a step of 8 bits

/**
 * Return a function that runs a graph. Each graph takes from the feeds those that it has inputs for.
 * @param {ToWorker & {kind: "start"}} message
 * @returns {Promise<RunGraph>}
 */
export async function startRuntime({ model, backend, runtime, files: { weights, ...graphs } }) {
  const [module, binary, data] = await Promise.all([...runtime, weights].map(unpacked));
  /** @type {typeof import("onnxruntime-common")} */
  const ort = await import(URL.createObjectURL(new Blob([module], { type: "text/javascript" })));
  ort.env.wasm.wasmBinary = binary;
  ort.env.wasm.numThreads = 1; // more would need headers that a file on a disk cannot have

  /** @type {Record<string, import("onnxruntime-common").InferenceSession>} */
  const sessions = {};
  for (const [name, graph] of Object.entries(graphs)) {
    sessions[name] = await ort.InferenceSession.create(await unpacked(graph), {
      // Only the network is worth a trip to the GPU. In its usual layout, NHWC, onnxruntime-web 1.31 gets a
      // convolution of 6 or 9 channels wrong, and our networks begin with one.
      executionProviders: [name === "network.onnx" ? { name: backend, preferredLayout: "NCHW" } : "wasm"],
      externalData: [{ path: "weights", data }],
      logSeverityLevel: 3, // errors only
    });
  }

  /** @type {RunGraph} */
  const runGraph = async (graph, feeds) => {
    const tensors = sessions[graph].inputMetadata.map((input) => {
      if (!input.isTensor) throw new Error(`The model's input ${input.name} is no tensor.`);
      const value = feeds[input.name];
      const data = value instanceof Float32Array ? value : [value];
      const shape = input.shape.map((side) => Number(side) || 1); // a graph may take any number of images
      return [input.name, new ort.Tensor(input.type, /** @type {Float32Array} */ (data), shape)];
    });
    const [output] = Object.values(await sessions[graph].run(Object.fromEntries(tensors)));
    return /** @type {Planes} */ (output.data);
  };
  await checkResults(model, runGraph);
  return runGraph;
}

/**
 * Throw unless the network gives what it gave in torch. A faulty GPU kernel would otherwise draw nonsense in silence.
 * @param {Model} model @param {RunGraph} runGraph
 */
async function checkResults({ channels, height, width, inputs, probe }, runGraph) {
  /** @param {number} planes */
  const pattern = (planes) => new Float32Array(planes * height * width).map((_, place) => Math.sin(place) / 2);
  const clean = await runGraph("network.onnx", {
    noisy: pattern(channels),
    half_logsnr: probe.halfLogsnr,
    noise: pattern(channels),
    label: 0,
    input: pattern(inputs?.channels ?? 0),
    known: pattern(1).map((value) => Number(value > 0)),
    hidden: false,
  });
  const step = clean.length / probe.values.length;
  const errors = probe.values.map(
    (value, at) => Math.abs(clean[Math.floor(at * step)] - value) / (1 + Math.abs(value)),
  );
  if (!(Math.max(...errors) < TOLERANCE)) throw new Error("A test of the model gave wrong numbers.");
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
