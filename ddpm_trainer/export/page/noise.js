// The noise of core/randomness.py, so that a seed gives the pictures that `ddpm-trainer sample` gives.

/** The values of `Purpose` that sampling uses. */
export const Purpose = { SAMPLE: 4, NOISE: 7, SAMPLER_NOISE: 9 };

/** @param {bigint} value */
const wrap = (value) => BigInt.asUintN(64, value);

/**
 * Return standard normal noise for one picture.
 * @param {Source} source @param {number} purpose @param {number} step @param {number} count
 */
export function noiseOfPicture(source, purpose, step, count) {
  const key = childKey(pictureKey(source, step), purpose);
  return new Float32Array(count).map((_, place) => normal(childKey(key, place)));
}

/**
 * Return the noise of an image-to-image model, in which each pixel has a key of its own.
 * @param {Source} source @param {number} purpose @param {number} step @param {number} channels @param {number} pixels
 */
export function noiseOfPlaces(source, purpose, step, channels, pixels) {
  const picture = pictureKey(source, step);
  const noise = new Float32Array(channels * pixels);
  for (let place = 0; place < pixels; place++) {
    const key = childKey(childKey(picture, place), purpose);
    for (let channel = 0; channel < channels; channel++) {
      noise[channel * pixels + place] = normal(childKey(key, channel));
    }
  }
  return noise;
}

/** @param {Source} source @param {number} step */
function pictureKey({ seed, index }, step) {
  return childKey(blake2b(`${seed}/${Purpose.SAMPLE}/${step}`), index);
}

/**
 * Return an output of SplitMix64 (Steele, Lea and Flood, 2014).
 * @param {bigint} parent @param {number} index
 */
function childKey(parent, index) {
  let bits = wrap(parent + BigInt(index + 1) * 0x9e3779b97f4a7c15n);
  bits = wrap((bits ^ (bits >> 30n)) * 0xbf58476d1ce4e5b9n);
  bits = wrap((bits ^ (bits >> 27n)) * 0x94d049bb133111ebn);
  return bits ^ (bits >> 31n);
}

// The polynomials of Giles, "Approximating the erfinv function", 2010, from the highest power down.
const ERFINV_MIDDLE = [
  2.81022636e-8, 3.43273939e-7, -3.5233877e-6, -4.39150654e-6, 2.1858087e-4, -1.25372503e-3, -4.17768164e-3,
  0.246640727, 1.50140941,
];
const ERFINV_TAILS = [
  -2.00214257e-4, 1.00950558e-4, 1.34934322e-3, -3.67342844e-3, 5.73950773e-3, -7.6224613e-3, 9.43887047e-3, 1.00167406,
  2.83297682,
];

/**
 * Return the normal quantile of a key's top 23 bits.
 * @param {bigint} key
 */
function normal(key) {
  const x = (Number(key >> 41n) + 0.5) / 2 ** 22 - 1;
  const w = -Math.log(1 - x * x);
  const at = w < 5 ? w - 2.5 : Math.sqrt(w) - 3;
  return Math.SQRT2 * x * (w < 5 ? ERFINV_MIDDLE : ERFINV_TAILS).reduce((sum, factor) => sum * at + factor);
}

// BLAKE2b's first state, and the order in which each round reads the message (RFC 7693, sections 2.6 and 2.7).
const BLAKE_STATE = `6a09e667f3bcc908 bb67ae8584caa73b 3c6ef372fe94f82b a54ff53a5f1d36f1
  510e527fade682d1 9b05688c2b3e6c1f 1f83d9abfb41bd6b 5be0cd19137e2179`;
const BLAKE_ORDERS = `0123456789abcdef ea489fd61c02b753 b8c052fdae367194 7931dcbe265a40f8 905724afe1bc683d
  2c6a0b834d75fe19 c51fed4a0763928b db7ec13950f4862a 6fe9b308c2d714a5 a2847615fb9e3cd0`;

/**
 * Return the 8-byte BLAKE2b digest of a text of up to 128 bytes. Browsers have no such hash built in.
 * @param {string} text
 */
function blake2b(text) {
  const block = new Uint8Array(128);
  const { written } = new TextEncoder().encodeInto(text, block);
  const words = new BigUint64Array(block.buffer);
  const state = BLAKE_STATE.split(/\s+/).map((digits) => BigInt(`0x${digits}`));
  const orders = BLAKE_ORDERS.split(/\s+/);

  const v = BigUint64Array.from([...state, ...state]);
  v[0] ^= 0x01010008n; // no key, and a digest of 8 bytes
  v[12] ^= BigInt(written);
  v[14] = ~v[14]; // this is the last block
  const first = v[0];
  for (let round = 0; round < 12; round++) {
    // Each round mixes the 4 columns of the state and then its 4 diagonals, with two words of the message each.
    [...orders[round % 10]].forEach((digit, turn) => {
      const [a, b, c, d] = [0, 1, 2, 3].map((row) => 4 * row + (((turn >> 1) + (turn < 8 ? 0 : row)) % 4));
      const [ofD, ofB] = turn % 2 ? [16n, 63n] : [32n, 24n];
      v[a] += v[b] + words[Number.parseInt(digit, 16)];
      v[d] = rotateRight(v[d] ^ v[a], ofD);
      v[c] += v[d];
      v[b] = rotateRight(v[b] ^ v[c], ofB);
    });
  }
  return first ^ v[0] ^ v[8];
}

/** @param {bigint} bits @param {bigint} count */
function rotateRight(bits, count) {
  return wrap((bits >> count) | (bits << (64n - count)));
}
