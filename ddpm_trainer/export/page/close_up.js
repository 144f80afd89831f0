// One picture, with variations of it and a slider to another. Both come from turning its noise toward other noise.

import { byId, create, download, onClick } from "./dom.js";
import { drawAll, Picture } from "./picture.js";

/** @import { Engine } from "./engine.js" */

const VARIATIONS = 6;
const PARTNERS = 12;
const FIRST_SPARE_INDEX = 1_000_000; // of the noises of a seed that no grid uses

export class CloseUp {
  /** @type {Picture | null} */
  #shown = null;
  /** @type {Picture[]} */
  #variations = [];
  /** @type {Picture[]} */
  #partners = [];
  /** From the shown picture to a partner. @type {Picture[]} */
  #frames = [];
  #spareIndex = FIRST_SPARE_INDEX;
  #slider = byId("between", HTMLInputElement);
  #engine;

  /** @param {Engine} engine */
  constructor(engine) {
    this.#engine = engine;
    onClick("save", () => this.#shown?.file && download(this.#shown.file, `${this.#shown.name}.png`));
    onClick("vary", () => this.#vary());
    byId("difference", HTMLInputElement).onchange = () => this.#vary();
    this.#slider.onchange = () => this.#shown?.file || this.#draw(); // in case the drawing was stopped
    this.#slider.oninput = () => this.#show(this.#frames[this.#slider.valueAsNumber]);
  }

  /** @param {Picture} picture @param {Picture[]} grid */
  open(picture, grid) {
    const place = grid.indexOf(picture);
    this.#partners = [...grid.slice(place + 1), ...grid.slice(0, place)].slice(0, PARTNERS);
    byId("partners", HTMLElement).replaceChildren(...cellsOf(this.#partners, (other) => this.#slideTo(other)));
    this.#spareIndex = FIRST_SPARE_INDEX;
    this.#choose(picture);
    this.#vary();
  }

  /** @param {Picture} picture */
  #choose(picture) {
    this.#frames = [];
    byId("slider", HTMLElement).hidden = true;
    this.#show(picture);
    byId("large", HTMLElement).scrollIntoView({ block: "nearest" });
  }

  /** @param {Picture} picture */
  #show(picture) {
    this.#shown = picture;
    picture.shownIn(byId("large", HTMLImageElement));
    this.#refresh();
  }

  #refresh() {
    byId("save", HTMLButtonElement).disabled = !this.#shown?.file;
  }

  #vary() {
    const original = this.#shown;
    if (!original) return;
    const [{ seed, label }] = original.job.mix;
    const share = byId("difference", HTMLInputElement).valueAsNumber;
    this.#variations = Array.from({ length: VARIATIONS }, (_, number) => {
      const job = turned(original.job, [{ seed, label, index: this.#spareIndex++, weight: 1 }], share);
      const name = `${original.name.split("-v")[0]}-v${this.#spareIndex - FIRST_SPARE_INDEX}`;
      return new Picture(job, name, `Variation ${number + 1}`);
    });
    const cells = cellsOf(this.#variations, (chosen) => {
      this.#choose(chosen);
      if (!chosen.file) this.#draw(); // in case the drawing was stopped
    });
    byId("variations", HTMLElement).replaceChildren(...cells);
    this.#draw();
  }

  /** @param {Picture} last */
  #slideTo(last) {
    const first = this.#frames[0] ?? this.#shown;
    const steps = Number(this.#slider.max);
    const between = Array.from({ length: steps - 1 }, (_, place) => {
      const name = `${first.name}-to-${last.name}-${place + 1}`;
      return new Picture(turned(first.job, last.job.mix, (place + 1) / steps), name, `Step ${place + 1} of ${steps}`);
    });
    this.#frames = [first, ...between, last];
    first.shownIn(byId("from", HTMLImageElement));
    last.shownIn(byId("to", HTMLImageElement));
    byId("slider", HTMLElement).hidden = false;
    this.#slider.valueAsNumber = steps / 2;
    this.#slider.focus();
    this.#show(this.#frames[steps / 2]);
    byId("large", HTMLElement).scrollIntoView({ block: "nearest" });
    this.#draw();
  }

  /** Draw the shown picture first, and the slider's from the middle outward. */
  #draw() {
    const fromMiddle = (/** @type {Picture} */ frame) =>
      Math.abs(2 * this.#frames.indexOf(frame) - this.#frames.length);
    const frames = [...this.#frames].sort((one, other) => fromMiddle(one) - fromMiddle(other));
    const pictures = new Set([
      ...(this.#shown ? [this.#shown] : []),
      ...frames,
      ...this.#variations,
      ...this.#partners,
    ]);
    drawAll(this.#engine, [...pictures], () => this.#refresh());
  }
}

/** @param {Picture[]} pictures @param {(picture: Picture) => void} choose */
function cellsOf(pictures, choose) {
  return pictures.map((each) => create("button", { className: "cell", onclick: () => choose(each) }, each.shownIn()));
}

/**
 * Return a job whose noise is a share of the way to another mix. The way is a quarter circle, on which noise keeps
 * its variance.
 * @param {Job} job @param {Source[]} other @param {number} share
 * @returns {Job}
 */
function turned(job, other, share) {
  /** @type {Map<number, Source>} */
  const byIndex = new Map();
  for (const [end, mix] of [job.mix, other].entries()) {
    const factor = (end ? Math.sin : Math.cos)((share * Math.PI) / 2);
    for (const source of mix) {
      byIndex.set(source.index, {
        ...source,
        weight: (byIndex.get(source.index)?.weight ?? 0) + factor * source.weight,
      });
    }
  }
  // The two ends may have a source in common, which then counts for more than the circle allows.
  const length = Math.hypot(...[...byIndex.values()].map(({ weight }) => weight));
  return { ...job, mix: [...byIndex.values()].map((source) => ({ ...source, weight: source.weight / length })) };
}
