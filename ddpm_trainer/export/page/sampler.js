// The sampler, which runs the table of recurrence.py, and the guided denoiser that it calls.

import { noiseOfPicture, Purpose } from "./noise.js";
import { toPixels } from "./pixels.js";

/** @typedef {(graph: string, feeds: Record<string, Planes | number | boolean>) => Promise<Planes>} RunGraph */

/**
 * Return a new picture, from a mix of the noises of some seeds.
 * @param {Model} model @param {RunGraph} runGraph @param {Job} job @param {Reporter} report
 */
export async function drawPicture(model, runGraph, job, report) {
  const denoise = guidedDenoiser(model, runGraph, job);
  const count = model.channels * model.height * model.width;
  /** @param {number} purpose @param {number} step */
  const noise = (purpose, step) =>
    weightedSum(job.mix.map((source) => [source.weight, noiseOfPicture(source, purpose, step, count)]));

  const planes = await runSampler(model, noise, async (noisy, call, first, shareAt) => {
    const clean = await denoise(noisy, call, { noise: first });
    await report(shareAt(1), () => toPixels(clean, model));
    return clean;
  });
  return toPixels("palette.onnx" in model.files ? await runGraph("palette.onnx", { images: planes }) : planes, model);
}

/**
 * Return the clean image. `estimate` is also given the first noise, and a function from the share of its own call that
 * is done to that of the whole.
 * @param {Model} model
 * @param {(purpose: number, step: number) => Planes} noise
 * @param {(noisy: Planes, call: Call, first: Planes, shareAt: (share: number) => number) => Promise<Planes>} estimate
 */
export async function runSampler(model, noise, estimate) {
  const costs = model.calls.map((call) => (call.graph === "network.onnx" ? 1 : 0.05));
  const total = costs.reduce((sum, cost) => sum + cost, 0);
  const first = noise(Purpose.NOISE, 0);
  let noisy = weightedSum([[model.firstScale, first]]);
  let earlier = [noisy, noisy];
  let spent = 0;
  for (const [number, call] of model.calls.entries()) {
    const now = [noisy, await estimate(noisy, call, first, (share) => (spent + share * costs[number]) / total)];
    const fresh = call.weights[4] ? [noise(Purpose.SAMPLER_NOISE, call.freshStep)] : [];
    noisy = weightedSum([...now, ...earlier, ...fresh].map((planes, place) => [call.weights[place], planes]));
    earlier = now;
    spent += costs[number];
  }
  if (!noisy.every(Number.isFinite)) throw new Error("The model drew pixels that are not finite.");
  return noisy;
}

/**
 * Return the denoiser of a job. Each class in its mix has a say by its share of the noise's variance. Classifier-free
 * guidance then extrapolates from the estimate that is told nothing.
 * @param {Model} model @param {RunGraph} runGraph @param {Job} job
 * @returns {Denoiser}
 */
export function guidedDenoiser(model, runGraph, { mix, guidance }) {
  /** @type {Map<number, number>} */
  const shares = new Map();
  for (const { label, weight } of mix) shares.set(label, (shares.get(label) ?? 0) + weight ** 2);

  return async (noisy, call, told) => {
    const strength = call.isGuided ? guidance : 1;
    const terms = [...shares].map(([label, share]) => ({ label, hidden: false, weight: strength * share }));
    terms.push({ label: -1, hidden: true, weight: 1 - strength });
    /** @type {[number, Planes][]} */
    const estimates = [];
    for (const { weight, ...condition } of terms.filter((term) => term.weight)) {
      const feeds = { noisy, half_logsnr: call.halfLogsnr, ...condition, ...told };
      estimates.push([weight, await runGraph(call.graph, feeds)]);
    }
    const clean = weightedSum(estimates);
    return model.clipsEstimates ? clean.map((value) => Math.max(-1, Math.min(1, value))) : clean;
  };
}

/**
 * @param {[number, Planes][]} terms
 * @returns {Planes}
 */
function weightedSum(terms) {
  const sum = new Float32Array(terms[0][1].length);
  for (const [weight, planes] of terms) {
    for (let place = 0; place < sum.length; place++) sum[place] += weight * planes[place];
  }
  return sum;
}
