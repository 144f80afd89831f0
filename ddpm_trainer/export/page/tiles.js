// At which size an image-to-image model sees a picture, and the tiles that cover it. See diffusion/tiling.py.

const LEAST_OVERLAP = 0.25; // of a tile's side
const MOST_WORKING_PIXELS = 2048 ** 2; // the sampler holds some 100 bytes for each

/**
 * Return the sizes at which the model may see a picture: that of `sample --input`, and its halves down to one tile.
 * @param {Model} model @param {Inputs} inputs @param {Size} size
 */
export function workingSizes(model, inputs, size) {
  const [width, height] = [inputs.factor * size.width, inputs.factor * size.height];
  const oneTile = Math.min(
    inputs.growth,
    (inputs.isPadded ? Math.min : Math.max)(model.width / width, model.height / height),
  );
  const asTrained = Math.min(inputs.scale, (inputs.largestSide ?? Infinity) / Math.max(width, height));
  const largest = Math.sqrt(MOST_WORKING_PIXELS / (width * height));
  const scales = [Math.min(largest, inputs.task === "upscale" ? 1 : Math.max(asTrained, oneTile))];
  for (let scale = scales[0]; scale > oneTile; scales.push(scale)) scale = scale / 3 > oneTile ? scale / 2 : oneTile;
  return scales.map((scale) => {
    const { width, height } = scaled(size, scale);
    return { width: inputs.factor * width, height: inputs.factor * height };
  });
}

/**
 * Return a size times a factor. A half goes to the even side, as in Python.
 * @param {Size} size @param {number} scale
 * @returns {Size}
 */
export function scaled({ width, height }, scale) {
  /** @param {number} side */
  const rounded = (side) => Math.max(1, side % 1 === 0.5 ? 2 * Math.round(side / 2) : Math.round(side));
  return { width: rounded(width * scale), height: rounded(height * scale) };
}

/**
 * Return the size to which a picture is padded, and the corners of its tiles.
 * @param {Model} model @param {Inputs} inputs @param {Size} size
 */
export function tilesOver(model, inputs, size) {
  const [width, height] = [Math.max(size.width, model.width), Math.max(size.height, model.height)];
  const lefts = tileStarts(width, model.width, inputs.factor);
  const corners = tileStarts(height, model.height, inputs.factor).flatMap((top) => lefts.map((left) => [left, top]));
  return { width, height, corners };
}

/**
 * Return where tiles begin along one side, evenly spread from end to end, at multiples of `multiple`.
 * @param {number} length @param {number} tile @param {number} multiple
 */
function tileStarts(length, tile, multiple) {
  const room = Math.floor((length - tile) / multiple);
  const steps = Math.ceil(room / Math.max(1, Math.floor(((1 - LEAST_OVERLAP) * tile) / multiple)));
  return Array.from({ length: steps + 1 }, (_, step) => multiple * Math.floor((room * step) / Math.max(1, steps)));
}

/**
 * Return one tile of some planes.
 * @param {Planes} planes @param {Size} whole @param {number[]} corner @param {Size} tile
 */
export function cropped(planes, whole, [left, top], { width, height }) {
  const channels = planes.length / (whole.width * whole.height);
  const crop = new Float32Array(channels * height * width);
  for (let row = 0; row < channels * height; row++) {
    const start = (Math.floor(row / height) * whole.height + top + (row % height)) * whole.width + left;
    crop.set(planes.subarray(start, start + width), row * width);
  }
  return crop;
}

/** The weighted mean of overlapping tiles. A tile's weight is a Hann window, which falls to nothing at its edges. */
export class Blend {
  /** @param {Size} whole @param {Model} tile */
  constructor(whole, tile) {
    this.whole = whole;
    this.tile = tile;
    /** It holds the mean of the tiles so far, and where there is none yet, the mean of the round before. */
    this.planes = new Float32Array(tile.channels * whole.height * whole.width);
    this.weights = new Float32Array(whole.height * whole.width);
    this.down = hannWindow(tile.height);
    this.across = hannWindow(tile.width);
  }

  /** Begin another round of tiles. */
  restart() {
    this.weights.fill(0);
  }

  /** @param {number[]} corner @param {Planes} values */
  add([left, top], values) {
    const { channels, height, width } = this.tile;
    for (let y = 0; y < height; y++) {
      for (let x = 0; x < width; x++) {
        const pixel = (top + y) * this.whole.width + left + x;
        const weight = this.down[y] * this.across[x];
        const share = weight / (this.weights[pixel] + weight);
        this.weights[pixel] += weight;
        for (let channel = 0; channel < channels; channel++) {
          const place = channel * this.weights.length + pixel;
          this.planes[place] += share * (values[(channel * height + y) * width + x] - this.planes[place]);
        }
      }
    }
  }
}

/** @param {number} side */
function hannWindow(side) {
  return new Float32Array(side).map((_, place) => Math.sin((Math.PI * (place + 0.5)) / side) ** 2);
}
