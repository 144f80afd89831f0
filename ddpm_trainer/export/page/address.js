// The page's settings, which live in its address after the #. So a link gives the same pictures, and Back works.

/**
 * @typedef {object} Settings
 * @property {string} seed
 * @property {number} label The number of a class, or -1 for no particular one.
 * @property {number} guidance
 * @property {number} count Of the pictures in the grid.
 * @property {number | null} picture The one that is open, from 0 as `sample` numbers them.
 * @property {Backend | null} backend
 */

export const PICTURES_AT_A_TIME = 12;
export const MOST_PICTURES = 600;
export const MOST_GUIDANCE = 10;

/**
 * @param {Model} model
 * @returns {Settings}
 */
function defaultSettings({ guidance, inputs, canBeGuided, classes }) {
  const needsClass = inputs && classes.length && !canBeGuided;
  return { seed: "0", label: needsClass ? 0 : -1, guidance, count: PICTURES_AT_A_TIME, picture: null, backend: null };
}

/**
 * Return the settings in the address, and a sentence on each that cannot be used.
 * @param {Model} model
 */
export function readAddress(model) {
  const settings = defaultSettings(model);
  const faults = [];
  for (const [key, text] of new URLSearchParams(location.hash.slice(1))) {
    const whole = /^\d{1,19}$/.test(text) ? BigInt(text) : -1n;
    const number = text.trim() ? Number(text) : -1;
    const isGuidance = model.canBeGuided && number >= 0 && number <= Math.max(MOST_GUIDANCE, model.guidance);
    if (key === "seed" && whole >= 0 && whole < 2n ** 63n) settings.seed = String(whole);
    else if (key === "class" && model.classes.includes(text)) settings.label = model.classes.indexOf(text);
    else if (key === "guidance" && isGuidance) settings.guidance = number;
    else if (key === "count" && whole > 0 && whole <= MOST_PICTURES) settings.count = number;
    else if (key === "picture" && whole >= 0 && whole < MOST_PICTURES) settings.picture = number;
    else if (key === "backend" && (text === "wasm" || text === "webgpu")) settings.backend = text;
    else faults.push(`The page cannot use “${key}=${text}” in its address, and has left that out.`);
  }
  settings.count = Math.max(settings.count, (settings.picture ?? 0) + 1);
  return { settings, faults };
}

/**
 * Return the present address with some other settings. It always has the seed, and otherwise no defaults.
 * @param {Model} model @param {Partial<Settings>} changes
 */
export function addressWith(model, changes) {
  const { seed, label, ...others } = { ...readAddress(model).settings, ...changes };
  const defaults = new Map(Object.entries(defaultSettings(model)));
  const address = new URLSearchParams({ seed, ...(label < 0 ? {} : { class: model.classes[label] }) });
  for (const [key, value] of Object.entries(others)) if (value !== defaults.get(key)) address.set(key, String(value));
  return `#${address}`;
}

export function randomSeed() {
  return String(Math.floor(Math.random() * 1e6));
}
