// Resizing an input so that a label map keeps its classes and a drawing its lines, as data/images/label_maps.py does.

import { resized } from "./pixels.js";

const FEW_COLOURS = 128;
const MOST_COLOURS = 4096;

/**
 * @param {Pixels} picture @param {Size} size @param {Inputs["filter"]} filter
 * @returns {Pixels}
 */
export function resizedInput(picture, size, filter) {
  if (filter !== "auto" && filter !== "labels") return resized(picture, size, filter);
  const regions = regionsOf(picture, filter === "auto" ? MOST_COLOURS : FEW_COLOURS);
  if (!regions) return resized(picture, size, "bicubic");
  if (filter === "labels") return resized(picture, size, "nearest");

  const { numbers, colours, areas } = regions;
  const cell = Math.min(picture.width / size.width, picture.height / size.height); // the pixels that become one
  const paper = areas.indexOf(Math.max(...areas));
  const [across, down] = [runLengths(numbers, picture.width, 1), runLengths(numbers, picture.height, picture.width)];
  const thin = [];
  const inRuns = areas.map(() => 0);
  for (let at = 0; at < numbers.length; at++) {
    if (numbers[at] !== paper && Math.min(across[at], down[at]) < cell) thin.push(at);
    if (across[at] > 1) inRuns[numbers[at]]++;
  }

  // Many colours must be regions, and not the shades of a subject. A drawing's ink is mostly in thin strokes.
  const regionCount = areas.filter((area, number) => 2 * inRuns[number] >= area).length;
  const isShaded = areas.length > FEW_COLOURS && 2 * regionCount < areas.length;
  const hasInk = colours.some((colour) => colour.some((value, at) => Math.abs(value - colours[paper][at]) > 127));
  const isDrawing = hasInk && 2 * thin.length > numbers.length - areas[paper];
  if (isShaded || isDrawing) return resized(picture, size, "bicubic");

  // Nearest neighbours make no new colour. A thin line then takes each pixel that it crosses, the boldest last.
  const result = resized(picture, size, "nearest");
  /** @type {Map<number, number>} */
  const crossings = new Map();
  for (const at of thin) {
    const row = Math.floor(((Math.floor(at / picture.width) + 0.5) * size.height) / picture.height);
    const column = Math.floor((((at % picture.width) + 0.5) * size.width) / picture.width);
    const key = (row * size.width + column) * areas.length + numbers[at];
    crossings.set(key, (crossings.get(key) ?? 0) + 1);
  }
  const lines = [...crossings].filter(([, count]) => count >= 0.75 * cell).sort((one, other) => one[1] - other[1]);
  for (const [key] of lines)
    result.data.set(colours[key % areas.length], Math.floor(key / areas.length) * result.channels);
  return result;
}

/**
 * Number the colours of a picture, unless they are too many, or most pixels differ from their neighbour.
 * @param {Pixels} picture @param {number} mostColours
 */
function regionsOf({ data, width, height, channels }, mostColours) {
  const numbers = new Uint16Array(width * height);
  const numberOfCode = new Map();
  const colours = [];
  const areas = [];
  let flat = 0;
  for (let at = 0; at < numbers.length; at++) {
    let code = 0;
    for (let channel = 0; channel < channels; channel++) code = 256 * code + data[at * channels + channel];
    if (!numberOfCode.has(code)) {
      if (colours.length === mostColours) return null;
      numberOfCode.set(code, colours.length);
      colours.push(data.slice(at * channels, (at + 1) * channels));
      areas.push(0);
    }
    numbers[at] = numberOfCode.get(code);
    areas[numbers[at]]++;
    if (at % width && numbers[at] === numbers[at - 1]) flat++;
  }
  return 2 * flat >= (width - 1) * height ? { numbers, colours, areas } : null;
}

/**
 * Return for each pixel the length of the stretch of its colour: in its row if `stride` is 1, and else in its column.
 * @param {Uint16Array} numbers @param {number} length Of a row or a column. @param {number} stride
 */
function runLengths(numbers, length, stride) {
  const lengths = new Uint32Array(numbers.length);
  for (let line = 0; line < numbers.length / length; line++) {
    const origin = stride === 1 ? line * length : line;
    for (let start = 0, end = 0; start < length; start = end) {
      while (end < length && numbers[origin + end * stride] === numbers[origin + start * stride]) end++;
      for (let place = start; place < end; place++) lengths[origin + place * stride] = end - start;
    }
  }
  return lengths;
}
