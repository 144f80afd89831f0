// The page of an image-to-image model: taking a picture, and comparing it with what the model makes of it.

import { byId, create, download, onClick } from "./dom.js";
import { Easel } from "./easel.js";
import { toPng } from "./formats.js";
import { drawAll, Picture } from "./picture.js";
import { makePixels } from "./pixels.js";
import { clearError, showError, stopTask } from "./status.js";
import { paintStrokes } from "./strokes.js";
import { scaled, tilesOver, workingSizes } from "./tiles.js";

/** @import { Settings } from "./address.js" */
/** @import { Engine } from "./engine.js" */

const MOST_INPUT_PIXELS = 4096 ** 2; // the largest canvas on an iPhone
const SIDE_ON_THE_SCREEN = 1024;
const MOST_TILES_UNASKED = 150;

export class Workbench {
  /** @type {{file: File, size: Size, workingSizes: Size[], hasHoles: boolean} | null} */
  #input = null;
  /** @type {Settings | null} */
  #settings = null;
  /** @type {Picture | null} */
  #output = null;
  /** The last file that was given. @type {File | null} */
  #wanted = null;
  #screen = byId("input", HTMLCanvasElement);
  #detail = byId("detail", HTMLSelectElement);
  #model;
  #inputs;
  #engine;
  #easel;

  /** @param {Model} model @param {Inputs} inputs @param {Engine} engine */
  constructor(model, inputs, engine) {
    this.#model = model;
    this.#inputs = inputs;
    this.#engine = engine;
    this.#easel = ["pairs", "inpaint"].includes(inputs.task) ? new Easel(inputs, () => this.#draw()) : null;
    engine.warmUp();

    const chooser = byId("file", HTMLInputElement);
    for (const id of ["choose", "choose-another"]) onClick(id, () => chooser.click());
    if (inputs.task === "pairs") for (const id of ["blank", "blank-again"]) onClick(id, () => this.#openBlank());
    chooser.onchange = () => {
      this.#open(chooser.files?.[0]);
      chooser.value = ""; // so that the same file can be chosen again
    };
    addEventListener("paste", (event) => this.#open(event.clipboardData?.files[0]));
    for (const type of /** @type {const} */ (["dragover", "dragleave", "drop"])) {
      addEventListener(type, (event) => {
        event.preventDefault();
        document.body.classList.toggle("dropping", type === "dragover");
        if (type === "drop") this.#open(event.dataTransfer?.files[0]);
      });
    }

    this.#detail.onchange = () => this.#draw();
    onClick("save", () => this.#output?.file && download(this.#output.file, `${this.#output.name}.png`));
    const divider = byId("divider", HTMLInputElement);
    divider.oninput = () => byId("comparison", HTMLElement).style.setProperty("--split", `${divider.value}%`);
  }

  /** @param {Settings} settings */
  show(settings) {
    this.#settings = settings;
    this.#draw();
  }

  /** Open a white sheet, as large as the inputs of training were. */
  async #openBlank() {
    const sheet = scaled(this.#model, Math.min(1 / this.#inputs.scale, SIDE_ON_THE_SCREEN / this.#model.width));
    this.#open(new File([await toPng(makePixels(sheet, 1, () => 255))], "sketch.png"));
  }

  /** @param {File | undefined} file */
  async #open(file) {
    if (!file) return;
    clearError();
    this.#wanted = file;
    const bitmap = await createImageBitmap(file).catch(() => null);
    if (file !== this.#wanted) return bitmap?.close(); // a later one may have been quicker to decode
    if (!bitmap) return showError(`This browser cannot read ${file.name} as a picture. Try a JPEG or a PNG file.`);
    const size = scaled(bitmap, Math.min(1, Math.sqrt(MOST_INPUT_PIXELS / (bitmap.width * bitmap.height))));
    const isClear = this.#putOnScreen(bitmap);
    const reduced = size.width < bitmap.width ? `, read at ${inWords(size)}` : "";
    byId("input-size", HTMLElement).textContent = inWords(bitmap) + reduced;
    bitmap.close();

    const sizes = workingSizes(this.#model, this.#inputs, size);
    const tiles = sizes.map((each) => tilesOver(this.#model, this.#inputs, each).corners.length);
    const texts = tiles.map((count, at) => `${inWords(sizes[at])}, ${count} ${count > 1 ? "tiles" : "tile"}`);
    this.#detail.replaceChildren(...texts.map((text) => create("option", { text })));
    const quick = tiles.findIndex((count) => count <= MOST_TILES_UNASKED);
    this.#detail.selectedIndex = quick < 0 ? sizes.length - 1 : quick;
    this.#detail.disabled = sizes.length === 1;

    this.#input = { file, size, workingSizes: sizes, hasHoles: isClear && this.#inputs.channels !== 4 };
    const isFirst = byId("bench", HTMLElement).hidden;
    byId("welcome", HTMLElement).hidden = true;
    byId("bench", HTMLElement).hidden = false;
    if (isFirst) byId("content", HTMLElement).focus({ preventScroll: true });
    this.#easel?.reset(this.#screen);
    this.#output?.update(null, false);
    this.#draw();
  }

  /**
   * Show the input, and return whether any of it is transparent.
   * @param {ImageBitmap} bitmap
   */
  #putOnScreen(bitmap) {
    const { width, height } = scaled(bitmap, SIDE_ON_THE_SCREEN / Math.max(bitmap.width, bitmap.height));
    const context = Object.assign(this.#screen, { width, height }).getContext("2d", { willReadFrequently: true });
    if (!context) return false;
    context.imageSmoothingQuality = "medium";
    context.drawImage(bitmap, 0, 0, width, height);
    byId("bench", HTMLElement).style.setProperty("--aspect", String(width / height));
    const { data } = context.getImageData(0, 0, width, height);
    for (let place = 3; place < data.length; place += 4) if (data[place] < 250) return true;
    return false;
  }

  /** Show what the model is given, beneath its output. An upscaler's input may have been reduced. @param {Given} given */
  #showBefore({ strokes, workingSize }) {
    const { task, factor } = this.#inputs;
    const { width, height } = task === "upscale" ? scaled(workingSize, 1 / factor) : this.#screen;
    const context = Object.assign(byId("before", HTMLCanvasElement), { width, height }).getContext("2d");
    if (!context) return;
    context.imageSmoothingQuality = "high";
    context.drawImage(this.#screen, 0, 0, width, height);
    if (task === "pairs") paintStrokes(context, strokes);
  }

  async #draw() {
    if (!this.#input || !this.#settings) return;
    const [{ file, size, workingSizes, hasHoles }, { seed, label, guidance }] = [this.#input, this.#settings];
    const { task, growth } = this.#inputs;
    const strokes = this.#easel?.strokes ?? [];
    const given = { file, size, strokes, workingSize: workingSizes[this.#detail.selectedIndex] };
    const name = `${file.name.replace(/\.[^.]*$/, "")}-${seed}`;
    const index = this.#model.hasNoiseByClass ? Math.max(0, label) : 0;
    const output = new Picture({ mix: [{ seed, index, label, weight: 1 }], guidance, given }, name, "The result");
    const hasWork = task !== "inpaint" || hasHoles || strokes.length > 0;

    this.#showBefore(given);
    output.shownIn(byId("after", HTMLImageElement));
    this.#output?.update(null, false);
    this.#output = output;
    byId("comparison", HTMLElement).classList.toggle("idle", !hasWork);
    byId("output-size", HTMLElement).textContent = inWords(
      task === "upscale" ? given.workingSize : scaled(size, growth),
    );
    const refresh = () => Object.assign(byId("save", HTMLButtonElement), { disabled: !this.#output?.file });
    refresh();
    if (hasWork) await drawAll(this.#engine, [output], refresh);
    else stopTask();
  }
}

/** @param {Size} size */
function inWords({ width, height }) {
  return `${width} × ${height}`;
}
