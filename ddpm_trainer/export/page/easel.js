// Painting on the input, with a pointer or with the keyboard: a mask to fill in, or a sketch.

import { byId, create, onClick } from "./dom.js";
import { paintStrokes } from "./strokes.js";

const MASK_COLOUR = "#ff3d81";
const SWATCHES = 11;
const KEY_STEP = 0.02; // of the picture's sides
/** @type {Record<string, number[]>} */
const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

export class Easel {
  /** @type {Stroke[]} */
  strokes = [];
  /** The stroke that is being painted. @type {Stroke | null} */
  #wet = null;
  /** @type {[number, number]} */
  #place = [0.5, 0.5];
  #canvas = byId("paint", HTMLCanvasElement);
  #inputs;
  #onChange;

  /** @param {Inputs} inputs @param {() => void} onChange Called when a stroke is finished or taken away. */
  constructor(inputs, onChange) {
    this.#inputs = inputs;
    this.#onChange = onChange;
    const canvas = this.#canvas;
    canvas.onpointerdown = (event) => {
      if (event.button || !event.isPrimary) return;
      canvas.setPointerCapture(event.pointerId);
      this.#follow(event);
      this.#begin();
    };
    canvas.onpointermove = (event) => event.isPrimary && this.#follow(event);
    canvas.onpointerup = canvas.onpointercancel = canvas.onblur = () => this.#end();
    canvas.onkeydown = (event) => this.#press(event);
    canvas.onfocus = byId("thickness", HTMLInputElement).oninput = () => this.#moveTo(...this.#place);
    onClick("undo", () => this.#keep(this.strokes.slice(0, -1)));
    onClick("wipe", () => this.#keep([]));
  }

  /**
   * Begin again, over a picture. For a sketch, offer that picture's own colours, since a label map has no others.
   * @param {HTMLCanvasElement} picture
   */
  reset(picture) {
    Object.assign(this.#canvas, { width: picture.width, height: picture.height });
    this.strokes = [];
    this.#wet = null;
    this.#render();
    if (this.#inputs.task !== "pairs") return;
    const swatches = commonColours(picture, 255 / this.#inputs.white).map((colour) => {
      const onclick = () => Object.assign(byId("colour", HTMLInputElement), { value: colour });
      const swatch = create("button", { className: "swatch", ariaLabel: `Paint in ${colour}`, onclick });
      swatch.style.background = colour;
      return swatch;
    });
    byId("swatches", HTMLElement).replaceChildren(...swatches);
  }

  /** @param {PointerEvent} event */
  #follow({ clientX, clientY }) {
    const { left, top, width, height } = this.#canvas.getBoundingClientRect();
    this.#moveTo((clientX - left) / width, (clientY - top) / height);
  }

  /** @param {KeyboardEvent} event */
  #press(event) {
    const arrow = ARROWS[event.key];
    if (arrow) {
      const [x, y] = this.#place.map((share, axis) => Math.min(1, Math.max(0, share + KEY_STEP * arrow[axis])));
      this.#moveTo(x, y);
    } else if (event.key !== " " && event.key !== "Enter") return;
    else if (this.#wet && !event.repeat) this.#end();
    else if (!event.repeat) this.#begin();
    event.preventDefault();
  }

  /** @param {number} x @param {number} y */
  #moveTo(x, y) {
    this.#place = [x, y];
    const { clientWidth, clientHeight } = this.#canvas;
    const width = `${byId("thickness", HTMLInputElement).valueAsNumber * Math.max(clientWidth, clientHeight)}px`;
    Object.assign(byId("brush", HTMLElement).style, { left: `${100 * x}%`, top: `${100 * y}%`, width });
    this.#wet?.points.push([x, y]);
    if (this.#wet) this.#render();
  }

  #begin() {
    const { task, white } = this.#inputs;
    const chosen = task === "pairs" ? byId("colour", HTMLInputElement).value : MASK_COLOUR;
    this.#wet = {
      shape: byId("box", HTMLInputElement).checked ? "box" : "line",
      colour: toHex(fromHex(chosen), white / 255), // a map of class numbers has a low byte for its white
      thickness: byId("thickness", HTMLInputElement).valueAsNumber,
      points: [this.#place],
    };
    this.#render();
  }

  #end() {
    if (this.#wet) this.#keep([...this.strokes, this.#wet]);
  }

  /** @param {Stroke[]} strokes */
  #keep(strokes) {
    this.strokes = strokes;
    this.#wet = null;
    this.#render();
    this.#onChange();
  }

  #render() {
    const context = this.#canvas.getContext("2d");
    context?.clearRect(0, 0, this.#canvas.width, this.#canvas.height);
    if (context) paintStrokes(context, this.#wet ? [...this.strokes, this.#wet] : this.strokes);
    for (const id of ["undo", "wipe"]) byId(id, HTMLButtonElement).disabled = !this.strokes.length;
  }
}

/** @param {HTMLCanvasElement} picture @param {number} gain */
function commonColours(picture, gain) {
  const side = 48;
  const context = new OffscreenCanvas(side, side).getContext("2d");
  if (!context) return [];
  context.imageSmoothingEnabled = false;
  context.drawImage(picture, 0, 0, side, side);
  const { data } = context.getImageData(0, 0, side, side);
  // Colours that differ only by JPEG's noise count as one, and the first stands for them.
  /** @type {{rgb: number[], count: number}[]} */
  const groups = [];
  for (let place = 0; place < data.length; place += 4) {
    const rgb = [...data.subarray(place, place + 3)];
    const group = groups.find((each) => each.rgb.every((value, channel) => gain * Math.abs(value - rgb[channel]) < 28));
    if (group) group.count++;
    else groups.push({ rgb, count: 1 });
  }
  const common = groups.filter(({ count }) => count > 8).sort((one, other) => other.count - one.count);
  return common.slice(0, SWATCHES).map(({ rgb }) => toHex(rgb, gain));
}

/** @param {string} colour */
function fromHex(colour) {
  return [1, 3, 5].map((start) => Number.parseInt(colour.slice(start, start + 2), 16));
}

/** @param {number[]} rgb @param {number} gain */
function toHex(rgb, gain) {
  const bytes = Uint8ClampedArray.from(rgb, (value) => gain * value);
  return `#${[...bytes].map((byte) => byte.toString(16).padStart(2, "0")).join("")}`;
}
