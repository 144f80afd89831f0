// Where the page begins. The controls only change the address, and the page then shows what the address says.

import { addressWith, MOST_GUIDANCE, randomSeed, readAddress } from "./address.js";
import { byId, onClick } from "./dom.js";
import { Engine } from "./engine.js";
import { Gallery } from "./gallery.js";
import { announce, clearError, showError } from "./status.js";
import { Workbench } from "./workbench.js";

addEventListener("error", ({ message }) => showError(`This browser could not run the page: ${message}`));
addEventListener("unhandledrejection", ({ reason }) => showError(reason));

/** @type {Model} */
const pageModel = JSON.parse(byId("model", HTMLScriptElement).text);
const pageEngine = new Engine(pageModel, readAddress(pageModel).settings.backend);
const view = pageModel.inputs
  ? new Workbench(pageModel, pageModel.inputs, pageEngine)
  : new Gallery(pageModel, pageEngine);

const controls = byId("controls", HTMLFormElement);
const seedField = byId("seed", HTMLInputElement);
const guidanceField = byId("guidance", HTMLInputElement);
const classField = /** @type {RadioNodeList | HTMLSelectElement | null} */ (controls.elements.namedItem("class"));

function followAddress() {
  const { settings, faults } = readAddress(pageModel);
  if (faults.length) showError(faults.join(" "));
  else clearError();
  if (seedField.value !== settings.seed) seedField.value = settings.seed; // which would move the caret
  guidanceField.value = String(settings.guidance);
  byId("guidance-value", HTMLOutputElement).value = String(settings.guidance);
  if (classField) classField.value = String(settings.label);
  // A Hugging Face Space shows the page in a frame, and takes the address for its own in this way.
  if (parent !== window) parent.postMessage({ hash: location.hash }, "https://huggingface.co");
  view.show(settings);
}

/** @param {Partial<import("./address.js").Settings>} changes */
const change = (changes) => location.replace(addressWith(pageModel, changes));

guidanceField.max = String(Math.max(MOST_GUIDANCE / 2, readAddress(pageModel).settings.guidance, pageModel.guidance));
guidanceField.oninput = () => Object.assign(byId("guidance-value", HTMLOutputElement), { value: guidanceField.value });
controls.onsubmit = (event) => event.preventDefault();
controls.onchange = ({ target }) => {
  if (target === guidanceField) change({ guidance: guidanceField.valueAsNumber });
  else if (target === seedField) seedField.reportValidity() && change({ seed: seedField.value.trim() });
  else if (classField) change({ label: Number(classField.value) });
};
onClick("new", () => location.assign(addressWith(pageModel, { seed: randomSeed(), picture: null })));

const linkButton = byId("link", HTMLButtonElement);
linkButton.hidden = Boolean(pageModel.inputs) || location.protocol === "file:" || !navigator.clipboard;
linkButton.onclick = async () => {
  await navigator.clipboard.writeText(new URL(addressWith(pageModel, {}), location.href).href);
  linkButton.textContent = "Copied";
  announce("The link is copied.");
  setTimeout(() => Object.assign(linkButton, { textContent: "Copy link" }), 2000);
};

addEventListener("hashchange", followAddress);
followAddress();
