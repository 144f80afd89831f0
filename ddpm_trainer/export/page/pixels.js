// Pictures as bytes: making them, and resizing them as Pillow does. A canvas resizes differently in each browser.

/**
 * Return a picture with the value that `valueAt` gives for each pixel's number and each channel.
 * @param {Size} size @param {number} channels @param {(pixel: number, channel: number) => number} valueAt
 * @returns {Pixels}
 */
export function makePixels({ width, height }, channels, valueAt) {
  const data = new Uint8ClampedArray(width * height * channels);
  for (let pixel = 0, place = 0; place < data.length; pixel++) {
    for (let channel = 0; channel < channels; channel++) data[place++] = valueAt(pixel, channel) + 1e-6; // .5 goes up
  }
  return { width, height, channels, data };
}

/** @param {Planes} planes @param {Size} size */
export function toPixels(planes, size) {
  const area = size.width * size.height;
  return makePixels(size, planes.length / area, (pixel, channel) => 127.5 * (planes[channel * area + pixel] + 1));
}

/**
 * Return the grey of the colour that begins at `place`, by ITU-R 601.
 * @param {ArrayLike<number>} values @param {number} place
 */
export function luma(values, place) {
  return 0.299 * values[place] + 0.587 * values[place + 1] + 0.114 * values[place + 2];
}

/** @param {number} x */
const sinc = (x) => (x ? Math.sin(Math.PI * x) / (Math.PI * x) : 1);

/** @type {Record<Filter, [reach: number, weight: (distance: number) => number]>} */
const KERNELS = {
  nearest: [0.5, () => 1],
  box: [0.5, () => 1],
  bilinear: [1, (x) => 1 - x],
  bicubic: [2, (x) => (x < 1 ? (1.5 * x - 2.5) * x * x + 1 : ((2.5 - 0.5 * x) * x - 4) * x + 2)],
  lanczos: [3, (x) => sinc(x) * sinc(x / 3)],
};

/**
 * Return a picture at another size: resized across and then down, each time to whole bytes.
 * @param {Pixels} picture @param {Size} size @param {Filter} filter
 */
export function resized(picture, size, filter) {
  if (picture.width === size.width && picture.height === size.height) return picture;
  // The colour of a clear pixel must not bleed into its neighbours.
  const hasAlpha = picture.channels === 4 && filter !== "nearest";
  const before = hasAlpha ? withColoursTimes(picture, (alpha) => alpha / 255) : picture;
  const after = transposedAndResized(transposedAndResized(before, size.width, filter), size.height, filter);
  return hasAlpha ? withColoursTimes(after, (alpha) => 255 / (alpha || 255)) : after;
}

/** @param {Pixels} picture @param {(alpha: number) => number} factor */
function withColoursTimes(picture, factor) {
  const { data } = picture;
  return makePixels(picture, 4, (at, channel) => data[4 * at + channel] * (channel < 3 ? factor(data[4 * at + 3]) : 1));
}

/**
 * Return a picture whose columns are this one's rows, at a new length.
 * @param {Pixels} picture @param {number} length @param {Filter} filter
 * @returns {Pixels}
 */
function transposedAndResized({ data, width, height, channels }, length, filter) {
  const [reach, weightAt] = KERNELS[filter];
  const step = width / length;
  const spread = filter === "nearest" ? 1 : Math.max(1, step);
  const result = new Uint8ClampedArray(length * height * channels);
  for (let line = 0; line < length; line++) {
    const centre = (line + 0.5) * step;
    const first = Math.max(0, Math.floor(centre - reach * spread + 0.5));
    const taps = Math.min(width, Math.floor(centre + reach * spread + 0.5)) - first;
    const weights = new Float64Array(taps).map((_, tap) => weightAt(Math.abs(first + tap + 0.5 - centre) / spread));
    const total = weights.reduce((sum, weight) => sum + weight);
    for (let row = 0; row < height; row++) {
      for (let channel = 0; channel < channels; channel++) {
        const start = (row * width + first) * channels + channel;
        let sum = 0;
        for (let tap = 0; tap < taps; tap++) sum += weights[tap] * data[start + tap * channels];
        result[(line * height + row) * channels + channel] = Math.floor(sum / total + 0.5);
      }
    }
  }
  return { data: result, width: height, height: length, channels };
}
