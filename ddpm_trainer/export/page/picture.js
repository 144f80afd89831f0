// A picture that the model is to draw, which shows itself as it forms.

import { create } from "./dom.js";
import { runTask, showProgress } from "./status.js";

/** @import { Engine } from "./engine.js" */

export class Picture {
  /** @type {Set<HTMLImageElement>} */
  #images = new Set();
  #url = "";

  /** @param {Job} job @param {string} name For its file, without the suffix. @param {string} description */
  constructor(job, name, description) {
    this.job = job;
    this.name = name;
    this.description = description;
    /** The finished PNG. @type {Blob | null} */
    this.file = null;
  }

  /** Return an image element that shows it from now on: a new one, unless one is given. */
  shownIn(image = create("img", { draggable: false })) {
    OWNERS.get(image)?.delete(image);
    OWNERS.set(image, this.#images.add(image));
    this.#refresh(image);
    return image;
  }

  /** @param {Blob | null} content @param {boolean} isFinished */
  update(content, isFinished) {
    URL.revokeObjectURL(this.#url);
    ADDRESSES.unregister(this);
    this.#url = content ? URL.createObjectURL(content) : "";
    ADDRESSES.register(this, this.#url, this);
    this.file = isFinished ? content : null;
    for (const image of this.#images) this.#refresh(image);
  }

  /** @param {HTMLImageElement} image */
  #refresh(image) {
    image.src = this.#url || "data:image/svg+xml,<svg xmlns='http://www.w3.org/2000/svg'/>";
    image.alt = this.description;
    image.dataset.state = this.file ? "done" : this.#url ? "forming" : "waiting";
  }
}

/** An object URL keeps its file in memory, so it goes when its picture does. @type {FinalizationRegistry<string>} */
const ADDRESSES = new FinalizationRegistry((url) => URL.revokeObjectURL(url));

/** For each image element, the set in which its picture lists it. @type {WeakMap<Element, Set<Element>>} */
const OWNERS = new WeakMap();

/**
 * Draw those of some pictures that are not finished, in order. `onDrawn` is called after each.
 * @param {Engine} engine @param {Picture[]} pictures @param {() => void} onDrawn
 */
export function drawAll(engine, pictures, onDrawn) {
  return runTask(async (signal) => {
    const waiting = pictures.filter((picture) => !picture.file);
    for (const [number, picture] of waiting.entries()) {
      const text = waiting.length > 1 ? `Drawing ${number + 1} of ${waiting.length}` : "Drawing";
      /** @param {number} share */
      const tell = (share) => {
        if (!signal.aborted) showProgress(...(engine.loading ?? [text, (number + share) / waiting.length]));
      };
      engine.onLoading = () => tell(0);
      tell(0);
      try {
        const file = await engine.draw(picture.job, signal, (share, preview) => {
          tell(share);
          // A stopped task may have finished this very picture since.
          if (preview && !signal.aborted && !picture.file) picture.update(preview, false);
        });
        picture.update(file, true);
      } catch (error) {
        if (!picture.file) picture.update(null, false);
        throw error;
      }
      onDrawn();
    }
  });
}
