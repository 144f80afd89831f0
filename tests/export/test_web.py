"""The exported page, in Chromium, against `sample`. The browser can resolve no name, so it has only this machine."""

import base64
import gzip
import io
import json
import re
import shutil
import subprocess
import threading
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import SpaceCard
from PIL import Image, ImageDraw
from playwright.sync_api import expect, sync_playwright

from ddpm_trainer.core.randomness import Purpose, child_keys, normal, root_key
from ddpm_trainer.data.images.label_maps import filter_for, resized_by
from ddpm_trainer.export import web_runtime
from tests.compatibility.loss_network import write_loss_network
from tests.helpers import ROOT, noise_picture, pixels, succeed, write_pictures

RUNTIME = ROOT / "node_modules/onnxruntime-web"
PUBLISHED = web_runtime.ADDRESS
HOSTILE = "</script><img src=x onerror=document.title=1>"
SEED = 2**63 - 1
DESKTOP, PHONE = 1280, 360

pytestmark = pytest.mark.skipif(
    not (shutil.which("chromium") and RUNTIME.exists()), reason="needs what `make test` installs"
)
expect.set_options(timeout=60_000)


class Handler(SimpleHTTPRequestHandler):
    def end_headers(self):
        self.send_header("Access-Control-Allow-Origin", "*")
        super().end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A folder, and its address on loopback. Pages get their runtime there, which is quicker than by interception."""
    folder = tmp_path_factory.mktemp("site")
    (folder / "dist").symlink_to(RUNTIME / "dist")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        address = f"http://127.0.0.1:{server.server_port}/"
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(web_runtime, "ADDRESS", f"{address}dist/")
            yield folder, address
        server.shutdown()


@pytest.fixture(scope="module")
def browser():
    arguments = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--disable-gpu"]
    arguments.append("--js-flags=--liftoff-only --wasm-lazy-validation")  # tiny models repay no better compiler
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=arguments)


@pytest.fixture
def tab(browser):
    """Opens tabs. None may throw, be wider than its screen, or ask for anything but its own files."""
    tabs, errors, requests = [], [], []

    def tab(width=DESKTOP, **options):
        page = browser.new_page(viewport={"width": width, "height": 800}, is_mobile=width == PHONE, **options)
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: requests.append(f"{request.method} {request.url}"))
        tabs.append((page, width))
        return page

    yield tab
    for page, width in tabs:
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        page.context.close()
    own = r"GET (blob:.*|data:.*|.*/index\.html|.*/files/[\w.-]+\.js\?\w+|.*/dist/ort[\w.-]+)"
    assert errors == [] and [request for request in requests if not re.fullmatch(own, request)] == []


def train(data, flags):
    succeed(f"train --recipe tiny --data {data} --num-samples 0 --steps 8 --lr 0.03 {flags}")


def address_of(folder):
    return Path(folder, "index.html").resolve().as_uri()


def finish(page):
    """Wait until nothing is left to draw."""
    expect(page.locator("body:has(#error[hidden]) img:visible:not([data-state=done])")).to_have_count(0)
    assert page.locator("#error:visible").all_inner_texts() == []
    expect(page.locator("#status")).to_be_hidden()


def saved(page, button="#save"):
    finish(page)
    with page.expect_download() as download:
        page.press(button, "Enter")
    return io.BytesIO(download.value.path().read_bytes())


def saved_grid(page):
    with zipfile.ZipFile(saved(page, "#save-all")) as archive:
        return np.stack([pixels(archive.open(name)) for name in archive.namelist()])


def sampled(flags):
    shutil.rmtree("drawn", ignore_errors=True)
    succeed(f"sample {flags} --out drawn")
    return np.stack([pixels(path) for path in sorted(Path("drawn").glob("*.png"))])


def assert_close(pictures, expected):
    assert pictures.shape == expected.shape and np.abs(pictures - expected).max() <= 2
    assert np.mean((expected > 0) & (expected < 255)) > 0.5  # or they might agree only by being clamped


def distance(first, second):
    return np.abs(first - second).mean()


@pytest.fixture(scope="module")
def classes(site):
    """A run with a guided sampler that looks back a step, and its page, whose texts are markup."""
    folder = site[0]
    data = write_pictures(folder / "data", 10)
    (data / "odd").rename(data / "<b> & co")
    train(data, f"--class-conditional --guidance 2 --guidance-interval 0.3,0.9 --sample-steps 4 --out {folder}/run")
    about = f"--title '{HOSTILE}' --credit '{HOSTILE} ©' --license MIT"
    succeed(f"export {folder}/run --format web {about} --out {folder}/page")
    return folder / "run", folder / "page"


@pytest.mark.usefixtures("short_palette")
def test_a_plain_model_draws_what_sample_draws_on_the_published_runtime_and_on_no_other(tab, monkeypatch):
    monkeypatch.setattr(web_runtime, "ADDRESS", PUBLISHED)
    write_loss_network("resnet")
    model = "--mixture-clusters 4 --mixture-first --clamp-loss --feature-loss 0.5 --loss-network resnet"
    sampler = "--mixture-steps 4 --sampler ddim --eta 0.75 --guidance 1.25 --palette 5"
    train(write_pictures("data", 32), f"{model} --hidden-classes 2 --loss-scale 2 {sampler} --out run")
    succeed("export run --format web --out page")
    page, changed = tab(PHONE, offline=True), {"body": "throw 'another runtime'"}

    def serve(route):
        path = RUNTIME / "dist" / route.request.url.removeprefix(PUBLISHED)
        route.fulfill(**(changed or {"path": path}), headers={"Access-Control-Allow-Origin": "*"})

    page.context.route(re.compile(f"^{re.escape(PUBLISHED)}"), serve)
    page.goto(f"{address_of('page')}#seed={SEED}")
    expect(page.get_by_role("alert")).to_contain_text("could not download its runtime")
    changed.clear()
    page.click("#retry")
    assert_close(saved_grid(page), sampled(f"run --seed {SEED} --count 12"))
    assert sorted(path.name for path in Path("page/files").iterdir()) == [
        "closed-form.onnx.0.js",
        "network.onnx.0.js",
        "palette.onnx.0.js",
        "weights.0.js",
    ]


def test_a_class_model_draws_what_sample_draws_by_keyboard_and_its_address_says_how(classes, tab):
    (run, folder), page = classes, tab(PHONE)
    page.goto(address_of(folder))
    assert_close(saved_grid(page), sampled(f"{run} --count 12"))
    assert page.title() == page.inner_text("h1") == HOSTILE and page.inner_text(".cell") == "<b> & co"
    assert f"{HOSTILE} © The model\u2019s licence is mit." in page.inner_text("footer")

    page.press("[name=class]:checked", "ArrowRight")
    expect(page.locator(".cell span")).to_have_count(0)
    page.keyboard.press("Tab")
    page.keyboard.press("Tab")
    page.keyboard.type("7")
    page.keyboard.press("Tab")
    page.keyboard.press("ArrowRight")
    page.press("#more", "Enter")
    expect(page.locator("#grid .cell")).to_have_count(24)
    expected = sampled(f"{run} --seed 7 --class '<b> & co' --guidance 2.25 --count 24")
    assert_close(saved_grid(page), expected)
    assert page.url.endswith("#seed=7&class=%3Cb%3E+%26+co&guidance=2.25&count=24")

    page.click("#new")
    expect(page.locator("#seed")).not_to_have_value("7")
    assert distance(saved_grid(page), expected) > 10
    page.go_back()
    expect(page.locator("#seed")).to_have_value("7")
    assert_close(saved_grid(page), expected)


def test_as_a_space_a_link_opens_a_picture_with_its_variations_and_a_slider_to_another(classes, site, tab):
    (run, folder), page = classes, tab()
    card = SpaceCard.load(folder / "README.md").data
    assert (card.sdk, card.app_file, card.title, card.license) == ("static", "index.html", HOSTILE, "mit")
    page.goto(f"{site[1]}page/index.html#seed=3&picture=1")
    first, second = sampled(f"{run} --seed 3 --count 3")[1:]
    with Image.open(file := saved(page)) as picture:
        assert (picture.text["seed"], picture.text["index"]) == ("3", "1")
    assert_close(pixels(file), first)

    page.click("#partners .cell")  # which is of the other class
    frames = []
    for place in (0, 1, 8, 15, 16):
        page.fill("#between", str(place))
        frames.append(pixels(saved(page)))
    from_first, from_second = ([distance(frame, end) for frame in frames] for end in (first, second))
    assert from_first == sorted(set(from_first)) and from_second == sorted(set(from_second), reverse=True)
    assert max(from_first[1], from_second[-2]) < distance(first, second) / 5

    page.click("#variations .cell")
    assert 2 < distance(pixels(saved(page)), first) < distance(first, second) * 2 / 3
    page.keyboard.press("Escape")
    expect(page.locator("#grid .cell").nth(1)).to_be_focused()


def test_a_stopped_variation_is_drawn_when_it_is_chosen_and_replaced_ones_free_their_files(classes, tab):
    page = tab()
    page.add_init_script("""
        const revoke = URL.revokeObjectURL, revoked = (window.revoked = []);
        URL.revokeObjectURL = (url) => revoked.push(url) && revoke(url);
    """)
    page.goto(f"{address_of(classes[1])}#count=1&picture=0")
    finish(page)
    replaced = page.locator("#variations img").first.get_attribute("src")
    page.evaluate("['vary', 'stop'].forEach((id) => document.getElementById(id).click())")
    page.click("#variations .cell")
    finish(page)
    page.request_gc()
    page.wait_for_function("(url) => revoked.includes(url)", arg=replaced)


def test_a_gpu_that_fails_gives_way_to_webassembly_which_shows_progress_and_can_be_stopped(classes, tab):
    page, builds = tab(), []
    page.add_init_script("navigator.gpu.requestAdapter = async () => ({ info: {} })")  # the worker still finds none
    page.on("request", lambda request: builds.extend(re.findall(r"ort\.(\w+)\.bundle", request.url)))
    page.goto(f"{address_of(classes[1])}#count=600")
    expect(page.locator("#doing")).to_contain_text(re.compile(r"Drawing (\d\d|[2-9]) of 600"))
    assert builds == ["webgpu", "wasm"] and "WebAssembly" in page.inner_text("footer")

    page.press("#stop", "Enter")
    expect(page.locator("#status")).to_be_hidden()
    page.wait_for_timeout(300)  # for a picture that was all but done
    done = page.locator("[data-state=done]")
    count = done.count()
    page.wait_for_timeout(300)
    assert 0 < done.count() == count < 600
    page.press("#more", "Enter")
    expect(done.nth(count)).to_be_attached()


def test_a_missing_file_a_damaged_one_wrong_numbers_and_a_bad_address_are_named(classes, tab):
    page, part = tab(PHONE), Path("page/files/weights.0.js")
    shutil.copytree(classes[1], "page")
    whole = part.read_text()
    part.unlink()
    page.goto(address_of("page"))
    expect(page.get_by_role("alert")).to_contain_text("files/weights.0.js, did not load. Keep the folder")
    part.write_text(whole[:1000] + whole[1004:])
    page.press("#retry", "Enter")
    expect(page.get_by_role("alert")).to_contain_text("A file of the model is damaged")
    expect(page.locator("#content")).to_be_focused()
    packed = whole.split('"')[1]
    weights = 1.1 * np.frombuffer(gzip.decompress(base64.b64decode(packed)), np.float32)
    part.write_text(whole.replace(packed, base64.b64encode(gzip.compress(weights.tobytes())).decode()))
    page.reload()
    expect(page.get_by_role("alert")).to_contain_text("A test of the model gave wrong numbers")
    part.write_text(whole)
    page.goto(f"{address_of('page')}#seed=5&class=<i>&count=1e9")
    expect(page.get_by_role("alert")).to_contain_text(re.compile("cannot use “class=<i>”.*cannot use “count=1e9”"))
    assert page.input_value("#seed") == "5"


@pytest.mark.parametrize(
    ("flags", "width"), [("--condition downscale:2", DESKTOP), ("--condition grayscale --class-conditional", PHONE)]
)
def test_an_image_to_image_model_draws_in_tiles_what_sample_draws(pictures, site, tab, flags, width):
    train(pictures, f"{flags} --image-size 8 --sampler dpmpp-2m-sde --sample-steps 3 --guidance 1.5 --out run")
    succeed("export run --format web --out page")
    noise_picture(99, (3, 13) if "downscale" in flags else (19, 13)).save("picture.png")
    page = tab(width)
    page.goto(f"{address_of('page')}#seed=4")
    page.set_input_files("#file", {"name": "notes.png", "mimeType": "image/png", "buffer": b"no picture"})
    expect(page.get_by_role("alert")).to_contain_text("cannot read notes.png")
    page.set_input_files("#file", "picture.png")
    expect(page.locator("#detail")).to_contain_text("tiles")
    assert_close(pixels(saved(page)), sampled("run --input picture.png --seed 4")[0])


def paint(page, *points):
    page.locator("#paint").scroll_into_view_if_needed()
    box = page.locator("#paint").bounding_box()
    for number, (x, y) in enumerate(points):
        page.mouse.move(box["x"] + x * box["width"], box["y"] + y * box["height"])
        if not number:
            page.mouse.down()
    page.mouse.up()


def test_a_mask_is_painted_by_pointer_or_keyboard_or_is_the_pictures_transparency(pictures, site, tab):
    train(pictures, "--condition mask --image-size 8 --sample-steps 3 --out run")
    succeed("export run --format web --out page")
    picture, mask = noise_picture(99, (20, 50)), Image.new("L", (50, 20))
    picture.save("picture.png")
    mask.paste(255, (25, 10, 30, 14))
    mask.save("mask.png")
    expected = sampled("run --input picture.png --mask mask.png")[0]
    page = tab(PHONE)
    page.goto(address_of("page"))
    page.set_input_files("#file", "picture.png")
    expect(page.get_by_text("Paint over what you want replaced")).to_be_visible()

    page.check("#box", force=True)
    paint(page, (0.5, 0.5), (0.6, 0.7))
    assert_close(pixels(saved(page)), expected)
    page.click("#undo")
    expect(page.locator("#save")).to_be_disabled()
    page.focus("#paint")
    for key in ["Space", *["ArrowLeft"] * 5, *["ArrowUp"] * 10, "Space"]:  # from where the pointer left the brush
        page.keyboard.press(key)
    assert_close(pixels(saved(page)), expected)
    page.select_option("#detail", index=1)
    assert_close(pixels(saved(page)), sampled("run --input picture.png --mask mask.png --input-scale 0.4")[0])

    picture.putalpha(mask.point(lambda value: 255 - value))
    picture.save("cut.png")
    page.set_input_files("#file", "cut.png")
    expect(page.locator("#undo")).to_be_disabled()
    assert_close(pixels(saved(page)), expected)


def test_with_its_own_runtime_and_no_network_a_page_takes_a_dropped_picture_and_a_sketch(site, tab):
    for folder, first in (("photos", 0), ("sketches", 10)):
        Path(folder).mkdir()
        for number in range(6):
            noise_picture(first + number, (16, 16)).convert("L").save(f"{folder}/{number}.png")
    train("photos", "--condition-data sketches --image-size 8 --sample-steps 3 --out run")
    succeed("export run --format web --offline --out page")
    page = tab(offline=True)
    page.goto(address_of("page"))
    assert page.evaluate("document.querySelector('[http-equiv]').content").startswith("connect-src 'none';")

    page.click("#blank")
    expect(page.locator("#input-size")).to_have_text("16 \u00d7 16")
    page.check("#box", force=True)
    paint(page, (0.25, 0.25), (0.75, 0.5))
    sketch = Image.new("L", (16, 16), 255)
    sketch.paste(0, (4, 4, 12, 8))
    sketch.save("sketch.png")
    assert_close(pixels(saved(page)), sampled("run --input sketch.png")[0])

    turned = Image.Exif()
    turned[0x0112] = 6
    noise_picture(99, (37, 22)).save("photo.png", exif=turned)
    drop = """bytes => {
        const dataTransfer = new DataTransfer();
        dataTransfer.items.add(new File([new Uint8Array(bytes)], "photo.png"));
        dispatchEvent(new DragEvent("drop", { dataTransfer }));
    }"""
    page.evaluate("""() => {
        const decode = createImageBitmap, held = new Promise((release) => (window.release = release));
        window.createImageBitmap = (file) => {
            window.createImageBitmap = decode;
            return decode(file).then((bitmap) => held.then(() => bitmap));
        };
    }""")
    for name in ("sketch.png", "photo.png"):  # of which the first is decoded last
        page.evaluate(drop, list(Path(name).read_bytes()))
    expect(page.locator("#input-size")).to_have_text("37 \u00d7 22")
    page.evaluate("release()")
    assert_close(pixels(saved(page)), sampled("run --input photo.png")[0])


def in_node(module, expression):
    """The value of an expression, in which `module` is one of the page's."""
    address = (ROOT / "ddpm_trainer/export/page" / module).as_uri()
    program = f"import * as module from '{address}'; console.log(JSON.stringify({expression}))"
    node = subprocess.run(["node", "--input-type=module"], input=program, capture_output=True, text=True, check=True)
    return json.loads(node.stdout)


def test_the_pages_noise_is_that_of_sample_far_into_the_tails():
    noise = in_node("noise.js", f"[...module.noiseOfPicture({{seed: '{SEED}', index: 5}}, 9, 1234, 100000)]")
    expected = normal(child_keys(root_key(SEED, Purpose.SAMPLE, 1234), 5)[None], Purpose.SAMPLER_NOISE, [100_000])[0]
    assert expected.abs().max() > 4 and np.allclose(noise, expected, rtol=0, atol=1e-5)


def test_the_page_resizes_as_pillow_does():
    filters, sizes = ("nearest", "box", "bilinear", "bicubic", "lanczos"), ((7, 5), (41, 28))
    picture = noise_picture(0, (13, 19))
    given = {"width": 19, "height": 13, "channels": 3, "data": np.ravel(picture).tolist()}
    cases = [[given, {"width": width, "height": height}, name] for name in filters for width, height in sizes]
    results = in_node("pixels.js", f"{json.dumps(cases)}.map((each) => [...module.resized(...each).data])")
    for (_, size, name), result in zip(cases, results, strict=True):
        expected = picture.resize(tuple(size.values()), Image.Resampling[name.upper()])
        assert np.abs(np.array(result) - np.ravel(expected)).max() <= 1, (name, size)


@pytest.mark.parametrize("how", ["auto", "labels"])
def test_the_page_keeps_the_classes_of_a_label_map_and_the_lines_of_a_drawing_as_sample_does(how):
    drawing, label_map = Image.new("RGB", (60, 45), "white"), Image.new("RGB", (60, 45), "navy")
    label_map.paste("red", (7, 9, 33, 38))
    for picture in (drawing, label_map):
        ImageDraw.Draw(picture).line([(3, 4), (55, 4), (40, 41)], "black")
    pictures = (drawing, label_map, noise_picture(0, (45, 60)))
    given = [{"width": 60, "height": 45, "channels": 3, "data": np.ravel(each).tolist()} for each in pictures]
    resize = f"(each) => [...module.resizedInput(each, {{width: 12, height: 9}}, '{how}').data]"
    for picture, result in zip(pictures, in_node("label_maps.js", f"{json.dumps(given)}.map({resize})"), strict=True):
        expected = resized_by(filter_for(picture, how, cell=5), picture, (12, 9))
        assert np.abs(np.array(result) - np.ravel(expected)).max() <= 1


def test_what_cannot_be_a_page_is_refused_before_any_work(refused):
    np.save("bands.npy", np.random.default_rng(0).random((6, 8, 8, 5), np.float32))
    train("bands.npy", "--array-layout nhwc --out run")
    assert "cannot show a model with scientific bands" in refused("export run --format web --out page")
    base = ROOT / "tests/fixtures/release-1/bases/unconditional"
    assert "--format web is for our own networks" in refused(f"export {base} --format web --out page")
    assert "--offline needs --format web" in refused("export run --offline --out page")
    assert "npm install onnxruntime-web@" in refused("export run --format web --runtime-from nowhere --out page")
    Path("other/dist").mkdir(parents=True)
    Path("other/dist", web_runtime.BUILDS["wasm"][0].name).write_text("another version")
    assert "its hash is sha256-" in refused("export run --format web --runtime-from other --out page")
    assert not Path("page").exists()
