// Finding and making the page's elements.

/**
 * @template {Element} T
 * @param {string} id @param {new () => T} type
 */
export function byId(id, type) {
  const element = document.getElementById(id);
  if (!(element instanceof type)) throw new Error(`The page has no ${id}.`);
  return element;
}

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag @param {Partial<HTMLElementTagNameMap[Tag]>} properties @param {(Node | string)[]} children
 */
export function create(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

/** @param {string} id @param {() => unknown} action */
export function onClick(id, action) {
  byId(id, HTMLButtonElement).addEventListener("click", action);
}

/**
 * Save a file among the user's downloads. Its name begins with the page's title.
 * @param {Blob} content @param {string} name
 */
export function download(content, name) {
  const title = document.title.toLowerCase().match(/[\p{L}\p{N}]+/gu) ?? [];
  const link = create("a", { href: URL.createObjectURL(content), download: [...title.slice(0, 5), name].join("-") });
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}
