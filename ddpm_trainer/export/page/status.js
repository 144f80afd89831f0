// What the page is busy with, and what went wrong. There is one task at a time, and a new one stops the last.

import { byId, onClick } from "./dom.js";

const statusBar = byId("status", HTMLElement);
const errorBox = byId("error", HTMLElement);
let running = new AbortController();

onClick("stop", () => {
  stopTask();
  announce("Stopped.");
});

export function stopTask() {
  running.abort();
  hide(statusBar);
}

/** Hide a box, and leave the keyboard's focus on something that can be seen. @param {HTMLElement} box */
function hide(box) {
  if (box.contains(document.activeElement)) byId("content", HTMLElement).focus({ preventScroll: true });
  box.hidden = true;
}

/** @param {(signal: AbortSignal) => Promise<void>} task */
export async function runTask(task) {
  running.abort();
  running = new AbortController();
  const { signal } = running;
  if (!byId("retry", HTMLButtonElement).hidden) clearError(); // that of an earlier task
  try {
    await task(signal);
    if (!signal.aborted) announce("Done.");
  } catch (error) {
    if (!signal.aborted) showError(error, () => runTask(task));
  }
  if (!signal.aborted) stopTask();
}

/**
 * Show what the task is doing. Without a share, the bar only shows that it is busy.
 * @param {string} text @param {number} [share]
 */
export function showProgress(text, share) {
  const bar = byId("progress", HTMLProgressElement);
  if (share === undefined) bar.removeAttribute("value");
  else bar.value = share;
  byId("doing", HTMLElement).textContent = text;
  if (statusBar.hidden) announce(text);
  statusBar.hidden = false;
}

/** @param {unknown} error @param {() => unknown} [retry] */
export function showError(error, retry) {
  byId("fault", HTMLElement).textContent = error instanceof Error ? error.message : String(error);
  const button = byId("retry", HTMLButtonElement);
  button.hidden = !retry;
  button.onclick = retry ?? null;
  errorBox.hidden = false;
  errorBox.scrollIntoView({ block: "nearest" });
}

export function clearError() {
  hide(errorBox);
}

/**
 * Tell a screen reader.
 * @param {string} text
 */
export function announce(text) {
  byId("announcement", HTMLElement).textContent = text;
}
