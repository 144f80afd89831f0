// The page of a model that makes new pictures: a grid, of which one can be opened.

import { addressWith, MOST_PICTURES, PICTURES_AT_A_TIME } from "./address.js";
import { CloseUp } from "./close_up.js";
import { byId, create, download, onClick } from "./dom.js";
import { toZip } from "./formats.js";
import { drawAll, Picture } from "./picture.js";

/** @import { Settings } from "./address.js" */
/** @import { Engine } from "./engine.js" */

export class Gallery {
  /** @type {Picture[]} */
  #pictures = [];
  /** @type {Settings | null} */
  #settings = null;
  #grid = byId("grid", HTMLElement);
  #model;
  #engine;
  #closeUp;

  /** @param {Model} model @param {Engine} engine */
  constructor(model, engine) {
    this.#model = model;
    this.#engine = engine;
    this.#closeUp = new CloseUp(engine);
    onClick("more", () => this.#more());
    onClick("save-all", () => this.#saveAll());
    onClick("back", () => this.#close());
    addEventListener("keydown", (event) => event.key === "Escape" && this.#close());
  }

  /** @param {Settings} settings */
  show(settings) {
    const before = this.#settings;
    const { seed, label, guidance, count, picture } = settings;
    this.#settings = settings;
    const kept = before?.seed === seed && before.label === label && before.guidance === guidance ? count : 0;
    for (const old of this.#pictures.splice(kept)) old.update(null, false);
    for (const cell of [...this.#grid.children].slice(kept)) cell.remove();
    while (this.#pictures.length < count) this.#add(settings, this.#pictures.length);

    byId("overview", HTMLElement).hidden = picture !== null;
    byId("close-up", HTMLElement).hidden = picture === null;
    this.#refresh();
    if (picture !== null) {
      this.#closeUp.open(this.#pictures[picture], this.#pictures);
      if (before && before.picture === null) byId("back", HTMLElement).focus();
      return;
    }
    if (kept && typeof before?.picture === "number") this.#grid.querySelectorAll("button")[before.picture]?.focus();
    this.#draw();
  }

  /** @param {Settings} settings @param {number} place */
  #add({ seed, label: chosen, guidance }, place) {
    const { classes, hasNoiseByClass } = this.#model;
    const label = chosen < 0 && classes.length ? place % classes.length : chosen; // in turn, as `sample` takes them
    const index = chosen >= 0 && hasNoiseByClass ? place * classes.length + chosen : place;
    const description = `Picture ${place + 1}${label < 0 ? "" : `: ${classes[label]}`}`;
    const picture = new Picture(
      { mix: [{ seed, index, label, weight: 1 }], guidance },
      `${seed}-${index}`,
      description,
    );
    const onclick = () => location.assign(addressWith(this.#model, { picture: place }));
    const cell = create("button", { className: "cell", onclick }, picture.shownIn());
    if (label !== chosen) cell.append(create("span", { ariaHidden: "true" }, classes[label]));
    this.#pictures.push(picture);
    this.#grid.append(cell);
  }

  #draw() {
    drawAll(this.#engine, this.#pictures, () => this.#refresh());
  }

  #refresh() {
    const isComplete = this.#pictures.every((picture) => picture.file);
    byId("save-all", HTMLButtonElement).disabled = !this.#pictures.some((picture) => picture.file);
    byId("more", HTMLButtonElement).disabled = isComplete && this.#pictures.length === MOST_PICTURES;
    const first = this.#grid.querySelector("img");
    if (first?.dataset.state === "done") byId("icon", HTMLLinkElement).href = first.src;
  }

  /** Finish a grid that was stopped, or else lengthen it. */
  #more() {
    const wasStopped = byId("status", HTMLElement).hidden && this.#pictures.some((picture) => !picture.file);
    const count = Math.min(this.#pictures.length + PICTURES_AT_A_TIME, MOST_PICTURES);
    if (wasStopped) this.#draw();
    else location.replace(addressWith(this.#model, { count }));
  }

  #close() {
    if (this.#settings?.picture !== null) location.assign(addressWith(this.#model, { picture: null }));
  }

  async #saveAll() {
    const files = this.#pictures.flatMap(({ file, name }) => (file ? new File([file], `${name}.png`) : []));
    download(await toZip(files), `${this.#settings?.seed}.zip`);
  }
}
