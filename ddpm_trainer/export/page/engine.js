// The page's side of the worker: choosing a backend, loading the model's files, and queueing jobs.

import { byId, create } from "./dom.js";

/** @typedef {(share: number, preview: Blob | null) => void} OnProgress */

const BACKEND_NAMES = { wasm: "processor, with WebAssembly", webgpu: "graphics card, with WebGPU" };
const NOT_THE_BACKENDS_FAULT = ["AbortError", "DataError", "NetworkError", "NotFoundError"];

export class Engine {
  /** @type {Worker | null} */
  #worker = null;
  /** @type {Promise<unknown>} */
  #queue = Promise.resolve();
  // A page on a disk cannot start a worker from a file.
  #workerUrl = URL.createObjectURL(new Blob([byId("worker", HTMLScriptElement).text], { type: "text/javascript" }));
  #model;
  #asked;
  #backend;

  /** @param {Model} model @param {Backend | null} asked */
  constructor(model, asked) {
    this.#model = model;
    this.#asked = asked;
    this.#backend = asked;
    /** What it is loading, and the share that is done if that is known. It is null once the model is ready. */
    this.loading = /** @type {[text: string, share?: number] | null} */ (["Loading the model"]);
    this.onLoading = () => {};
  }

  /** Load the model, unless that has been done. A fault shows when a picture is asked for. */
  warmUp() {
    this.#inTurn(() => this.#onAnyBackend(async () => {})).catch(() => {});
  }

  /**
   * Return a job's picture as a PNG file.
   * @param {Job} job @param {AbortSignal} signal @param {OnProgress} onProgress
   */
  draw(job, signal, onProgress) {
    return this.#inTurn(() => {
      signal.throwIfAborted();
      return this.#onAnyBackend(async (worker) => {
        signal.throwIfAborted();
        signal.onabort = () => ask(worker, { kind: "stop" });
        const picture = await ask(worker, { kind: "draw", job }, onProgress);
        return /** @type {Blob} */ (picture);
      });
    });
  }

  /** @template T @param {() => Promise<T>} work */
  #inTurn(work) {
    const result = this.#queue.then(work);
    this.#queue = result.catch(() => {});
    return result;
  }

  /**
   * Do some work in a started worker. GPUs and their drivers vary, so if one fails, the work is done in WebAssembly.
   * @template T @param {(worker: Worker) => Promise<T>} work
   * @returns {Promise<T>}
   */
  async #onAnyBackend(work) {
    this.#backend ??= await bestBackend();
    try {
      this.#worker ??= await this.#start(this.#backend);
      return await work(this.#worker);
    } catch (error) {
      if (error instanceof Error && NOT_THE_BACKENDS_FAULT.includes(error.name)) throw error;
      this.#worker?.terminate();
      this.#worker = null;
      if (this.#backend === "wasm" || this.#asked) {
        throw new Error(`The model could not run on this device. The browser says: ${Object(error).message}`);
      }
      this.#backend = "wasm";
      return this.#onAnyBackend(work);
    }
  }

  /** @param {Backend} backend */
  async #start(backend) {
    const model = this.#model;
    const places = [...model.runtimes[backend], ...Object.values(model.files)];
    const count = places.flatMap((place) => ("scripts" in place ? place.scripts : [])).length;
    let loaded = 0;
    const onPart = () => this.#tell(["Loading the model", ++loaded / count]);
    const [module, binary, ...rest] = await Promise.all(places.map((place) => packed(place, onPart)));
    const files = Object.fromEntries(Object.keys(model.files).map((name, number) => [name, rest[number]]));

    this.#tell(["Starting the model"]);
    const worker = new Worker(this.#workerUrl);
    await ask(worker, { kind: "start", model, backend, runtime: [module, binary], files }).catch((error) => {
      worker.terminate();
      throw error;
    });
    byId("backend", HTMLElement).textContent = `It is running on this device’s ${BACKEND_NAMES[backend]}.`;
    this.#tell(null);
    return worker;
  }

  /** @param {Engine["loading"]} loading */
  #tell(loading) {
    this.loading = loading;
    this.onLoading();
  }
}

/** @returns {Promise<Backend>} */
async function bestBackend() {
  const adapter = await navigator.gpu?.requestAdapter().catch(() => null);
  return adapter && !adapter.info?.isFallbackAdapter ? "webgpu" : "wasm"; // a GPU in software is far slower
}

/**
 * Send the worker a message, and return its picture.
 * @param {Worker} worker @param {ToWorker} message @param {OnProgress} [onProgress]
 * @returns {Promise<Blob | null>}
 */
function ask(worker, message, onProgress) {
  const { port1, port2 } = new MessageChannel();
  return new Promise((resolve, reject) => {
    port1.onmessage = (/** @type {MessageEvent<FromWorker>} */ { data }) => {
      if (data.kind === "progress") return onProgress?.(data.share, data.preview);
      port1.close();
      if (data.kind === "done") resolve(data.picture);
      else reject(Object.assign(new Error(data.message), { name: data.name }));
    };
    if (message.kind !== "stop") worker.onerror = (event) => reject(new Error(event.message || "Its worker failed."));
    worker.postMessage(message, [port2]);
  });
}

/**
 * @param {Place} place @param {() => void} onPart
 * @returns {Promise<Packed>}
 */
async function packed(place, onPart) {
  if ("url" in place) return place;
  const parts = place.scripts.map(async (src) => {
    const script = document.head.appendChild(create("script", { src }));
    await new Promise((resolve) => {
      script.onload = script.onerror = resolve;
    });
    script.remove();
    if (!("base64" in script)) {
      const advice =
        location.protocol === "file:"
          ? "Keep the folder “files” beside this page. If they came in a zip file, extract all of it first."
          : "Check your connection, and try again.";
      throw new DOMException(`A part of the model, ${src.split("?")[0]}, did not load. ${advice}`, "NotFoundError");
    }
    onPart();
    return String(script.base64);
  });
  return { parts: await Promise.all(parts) };
}
