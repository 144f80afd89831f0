// The worker, which does all the computing so that the page's thread stays free. It takes one job at a time.

import { toPng } from "./formats.js";
import { drawFromInput } from "./image_to_image.js";
import { startRuntime } from "./runtime.js";
import { drawPicture, guidedDenoiser } from "./sampler.js";

const MILLISECONDS_BETWEEN_REPORTS = 60;
const PREVIEWS_SHARE_OF_TIME = 0.05;

/** @type {{model: Model, runGraph: import("./sampler.js").RunGraph}} */
let started;
let isStopped = false;

self.onmessage = async (/** @type {MessageEvent<ToWorker>} */ { data: message, ports: [port] }) => {
  /** @param {FromWorker} answer */
  const tell = (answer) => port.postMessage(answer);
  isStopped = message.kind === "stop";
  try {
    if (message.kind === "start") started = { model: message.model, runGraph: await startRuntime(message) };
    tell({ kind: "done", picture: message.kind === "draw" ? await draw(message.job, reporter(tell)) : null });
  } catch (error) {
    const { name, message } = error instanceof Error ? error : new Error(String(error));
    tell({ kind: "failed", name, message });
  }
};

/** @param {Job} job @param {Reporter} report */
async function draw(job, report) {
  const { model, runGraph } = started;
  const pixels =
    model.inputs && job.given
      ? await drawFromInput(model, model.inputs, guidedDenoiser(model, runGraph, job), job.mix[0], job.given, report)
      : await drawPicture(model, runGraph, job, report);
  const [{ seed, index }, ...others] = job.mix;
  return toPng(pixels, { Software: "ddpm-trainer", ...(others.length ? {} : { seed, index }) });
}

/**
 * Return a function that now and then tells the page of progress, and lets a message to stop come in.
 * @param {(answer: FromWorker) => void} tell
 * @returns {Reporter}
 */
function reporter(tell) {
  let [nextReport, nextPreview] = [performance.now() + MILLISECONDS_BETWEEN_REPORTS, 0];
  return async (share, picture) => {
    const now = performance.now();
    if (now < nextReport) return;
    const preview = now < nextPreview ? null : await toPng(picture());
    if (preview) nextPreview = now + (performance.now() - now) / PREVIEWS_SHARE_OF_TIME;
    tell({ kind: "progress", share, preview });
    await new Promise((resume) => setTimeout(resume));
    if (isStopped) throw new DOMException("Stopped.", "AbortError");
    nextReport = performance.now() + MILLISECONDS_BETWEEN_REPORTS;
  };
}
