"""The Hub's refusals keep their reason, and its models their name. A server on loopback stands in for it."""

import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from huggingface_hub import ModelCard, constants

from tests.helpers import checkpoint, succeed

ANSWERS = {
    "gated": (403, "GatedRepo", "Accept its terms"),
    "misspelt": (401, "RepoNotFound", "hf auth login"),
    "revised": (404, "RevisionNotFound", "no branch, tag or commit"),
    "single": (404, "EntryNotFound", "lacks model.safetensors"),
    "forbidden": (403, "", "403 Forbidden"),
}


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        status, code, _ = ANSWERS[self.path.split("/")[2]]
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.mark.parametrize("name", ANSWERS)
def test_a_refusal_names_its_cause(name, refused, monkeypatch):
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        for key, value in {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": template,
            "HF_HUB_OFFLINE": False,
        }.items():
            monkeypatch.setattr(constants, key, value)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        try:
            assert ANSWERS[name][2] in refused(f"sample someone/{name} --out drawn")
        finally:
            server.shutdown()


def test_a_fine_tune_remembers_the_name_of_an_export_on_the_hub(tiny, monkeypatch):
    tiny("--out run --steps 1")
    succeed("export run --allow-copies --out export")
    repository, commit = Path("hub/models--someone--photos").absolute(), "a" * 40
    shutil.copytree("export", repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(repository.parent))
    tiny("--from someone/photos --out tuned --steps 1")
    assert checkpoint("tuned")["settings"]["base"] == f"someone/photos@{commit}"
    succeed("export tuned --allow-copies --out again")
    assert ModelCard.load("again/README.md").data.base_model in ("someone/photos", ["someone/photos"])
