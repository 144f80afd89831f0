"""How soon an exported page shows its pictures in WebAssembly, and whether it stays responsive meanwhile.

    ddpm-trainer export results/cats --format web --offline --out page
    python -m benchmarks.web_page page

Each trial opens the page from the disk in a new headless Chromium with no network, waits for its grid, and clicks
"New pictures". The times are by the page's own clock. The stall is the longest that a 10 ms timer on the page's thread
had to wait, from its opening on.
"""

import shutil
from pathlib import Path
from statistics import median

from playwright.sync_api import Playwright, sync_playwright

from benchmarks.common import machine_name, new_parser, print_table

_WATCH = """
window.seen = { done: [], click: 0, stall: 0 };
let last = performance.now();
setInterval(() => {
  seen.stall = Math.max(seen.stall, performance.now() - last);
  last = performance.now();
}, 10);
document.addEventListener("click", (event) => Object.assign(seen, { click: event.timeStamp }), true);
const onLoad = ({ target }) => target.dataset.state === "done" && seen.done.push(performance.now());
document.addEventListener("load", onLoad, true);
"""
_MEASURES = ("Opening to the first picture", "Click to the first picture", "Click to the whole grid", "Longest stall")
_TIMEOUT = 600_000  # milliseconds


def trial(playwright: Playwright, folder: Path) -> list[float]:
    """Return each of the measures, in milliseconds."""
    browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
    page = browser.new_page(offline=True)
    page.add_init_script(_WATCH)
    page.goto(f"{(folder / 'index.html').resolve().as_uri()}#backend=wasm")
    count = page.locator("#grid img").count()

    def wait_for(pictures: int) -> None:
        has_ended = f"() => seen.done.length >= {pictures} || !document.getElementById('error').hidden"
        page.wait_for_function(has_ended, polling=200, timeout=_TIMEOUT)
        if page.is_visible("#error"):
            raise SystemExit(f"{page.inner_text('#fault')} The page must be exported with --offline.")

    wait_for(count)
    page.click("#new")
    wait_for(2 * count)
    seen = page.evaluate("seen")
    browser.close()
    return [seen["done"][0], seen["done"][count] - seen["click"], seen["done"][-1] - seen["click"], seen["stall"]]


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("page", type=Path, help="the folder of a page that draws a grid, exported with --offline")
    parser.add_argument("--trials", type=int, default=5)
    arguments = parser.parse_args()
    with sync_playwright() as playwright:
        trials = [trial(playwright, arguments.page) for _ in range(arguments.trials)]
    print(machine_name("cpu"))
    rows = zip(_MEASURES, zip(*trials, strict=True), strict=True)
    print_table(
        ["Seconds", "Median", "Most"],
        ([name, f"{median(times) / 1000:.2f}", f"{max(times) / 1000:.2f}"] for name, times in rows),
    )


if __name__ == "__main__":
    main()
