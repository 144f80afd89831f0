// Drawing a picture from a picture of any size, as models/image_to_image.py does.

import { resizedInput } from "./label_maps.js";
import { noiseOfPlaces } from "./noise.js";
import { luma, makePixels, resized, toPixels } from "./pixels.js";
import { runSampler } from "./sampler.js";
import { paintStrokes } from "./strokes.js";
import { Blend, cropped, scaled, tilesOver } from "./tiles.js";

/** @typedef {{pixels: Pixels, holes: Pixels | null}} Input The holes are 255 where a pixel is to be painted. */

/**
 * @param {Model} model @param {Inputs} inputs @param {Denoiser} denoise
 * @param {Source} source @param {Given} given @param {Reporter} report
 */
export async function drawFromInput(model, inputs, denoise, source, given, report) {
  const { workingSize } = given;
  let { pixels, holes } = await readInput(inputs, given);
  if (inputs.task === "upscale") pixels = resized(pixels, scaled(workingSize, 1 / inputs.factor), "bicubic");

  const shown = {
    pixels: resizedInput(holes ? greyedOut(pixels, holes) : pixels, workingSize, inputs.filter),
    holes: holes && hardened(resized(hardened(holes), workingSize, "bilinear")),
  };
  const output = await sampleInTiles(model, inputs, denoise, source, shown, report);
  return withInputKept(
    resized(output, scaled(pixels, inputs.factor * inputs.growth), "bicubic"),
    { pixels, holes },
    inputs,
  );
}

/**
 * Return the picture with any sketch on it. For inpainting, the strokes and any transparency are the holes.
 * @param {Inputs} inputs @param {Given} given
 * @returns {Promise<Input>}
 */
async function readInput({ task, channels, background }, { file, strokes, size }) {
  const context = new OffscreenCanvas(size.width, size.height).getContext("2d", { willReadFrequently: true });
  if (!context) throw new Error("The picture is too large for this device.");
  const read = () => context.getImageData(0, 0, size.width, size.height).data;

  let painted = null;
  if (task === "inpaint") {
    paintStrokes(context, strokes);
    painted = read();
    context.clearRect(0, 0, size.width, size.height);
  } else if (channels !== 4) {
    context.fillStyle = background;
    context.fillRect(0, 0, size.width, size.height);
  }
  const bitmap = await createImageBitmap(file);
  context.imageSmoothingQuality = "high";
  context.drawImage(bitmap, 0, 0, size.width, size.height);
  bitmap.close();
  if (task !== "inpaint") paintStrokes(context, strokes);

  const rgba = read();
  /** @param {number} at */
  const clearness = (at) => (channels === 4 ? 0 : 255 - rgba[4 * at + 3]);
  return {
    pixels: makePixels(size, channels, (at, channel) => (channels > 1 ? rgba[4 * at + channel] : luma(rgba, 4 * at))),
    holes: painted && makePixels(size, 1, (at) => (painted[4 * at + 3] > 127 ? 255 : clearness(at))),
  };
}

/**
 * What lies under a hole must not reach the model, as it would through the filter's outer lobes.
 * @param {Pixels} pixels @param {Pixels} holes
 */
function greyedOut({ data, channels }, holes) {
  return makePixels(holes, channels, (at, channel) => (holes.data[at] ? 127 : data[at * channels + channel]));
}

/** @param {Pixels} holes */
function hardened(holes) {
  return makePixels(holes, 1, (at) => holes.data[at] && 255);
}

/**
 * Return an output of the input's size. The tiles' estimates are blended at every step, so there are no seams.
 * @param {Model} model @param {Inputs} inputs @param {Denoiser} denoise
 * @param {Source} source @param {Input} shown @param {Reporter} report
 */
async function sampleInTiles(model, inputs, denoise, source, { pixels, holes }, report) {
  const whole = tilesOver(model, inputs, pixels);
  const input = padded(pixels, whole, (byte) => Math.min(1, (2 * byte) / inputs.white - 1));
  const known = padded(holes ?? makePixels(pixels, 1, () => 0), whole, (byte) => (byte ? 0 : 1));
  const blend = new Blend(whole, model);
  /** @param {Planes} planes */
  const unpadded = (planes) => toPixels(cropped(planes, whole, [0, 0], pixels), pixels);
  /** @param {number} purpose @param {number} step */
  const noise = (purpose, step) => noiseOfPlaces(source, purpose, step, model.channels, whole.width * whole.height);

  const planes = await runSampler(model, noise, async (noisy, call, first, shareAt) => {
    blend.restart();
    for (const [number, corner] of whole.corners.entries()) {
      /** @param {Planes} planes */
      const crop = (planes) => cropped(planes, whole, corner, model);
      const told = { input: crop(input), known: crop(known), noise: crop(first) };
      // A tile without a hole is its own estimate, so a small hole in a large photograph is quick.
      const isSettled = holes && told.known.every(Boolean);
      blend.add(corner, isSettled ? told.input : await denoise(crop(noisy), call, told));
      const preview = () => withInputKept(unpadded(blend.planes), { pixels, holes }, inputs);
      await report(shareAt((number + 1) / whole.corners.length), preview);
    }
    return blend.planes.slice();
  });
  return unpadded(planes);
}

/**
 * Return a picture as planes, mirrored at its right and lower edges to fill a size.
 * @param {Pixels} pixels @param {Size} size @param {(byte: number) => number} valueOfByte
 */
function padded({ data, width, height, channels }, size, valueOfByte) {
  /** @param {number} place @param {number} side */
  const mirrored = (place, side) => Math.min(place % (2 * side), 2 * side - 1 - (place % (2 * side)));
  return new Float32Array(channels * size.height * size.width).map((_, place) => {
    const row = Math.floor(place / size.width);
    const pixel = mirrored(row % size.height, height) * width + mirrored(place % size.width, width);
    return valueOfByte(data[pixel * channels + Math.floor(row / size.height)]);
  });
}

/**
 * Return the output with what the input has settled: the pixels around a hole, or a grey picture's brightness.
 * @param {Pixels} output @param {Input} input @param {Inputs} inputs
 */
function withInputKept(output, { pixels, holes }, { task }) {
  const { data, channels } = output;
  if (holes) {
    return makePixels(output, channels, (at, channel) => {
      const kept = pixels.data[at * channels + channel];
      return kept + (holes.data[at] / 255) * (data[at * channels + channel] - kept);
    });
  }
  if (task !== "colour") return output;
  return makePixels(output, channels, (at, channel) => {
    // Where a colour would leave the range, it is made paler, so that no clamp changes the brightness.
    const grey = pixels.data[at];
    const drawnGrey = luma(data, at * channels);
    let share = 1;
    for (let each = 0; each < channels; each++) {
      const chroma = data[at * channels + each] - drawnGrey;
      if (chroma) share = Math.min(share, (chroma > 0 ? 255 - grey : grey) / Math.abs(chroma));
    }
    return grey + share * (data[at * channels + channel] - drawnGrey);
  });
}
