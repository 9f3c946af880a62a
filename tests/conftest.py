import json
import os
import shutil
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread
from unittest.mock import patch

import pytest

with suppress(ImportError):  # the GPU's tests need only pytest
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
    settings.load_profile("seeded")


def pytest_configure(config):
    # Outside `-m gpu` the tests run in fp32 on the CPU, whatever the machine, and interpret the kernels.
    if config.option.markexpr != "gpu":
        os.environ.update(CUDA_VISIBLE_DEVICES="", TRITON_INTERPRET="1")


def pytest_runtest_setup(item):
    import torch

    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    if item.get_closest_marker("layouts") and not (item.config.rootpath / "layouts/__init__.py").exists():
        pytest.skip("needs layouts/")


@pytest.fixture(scope="session", autouse=True)
def process_group():
    """A CPU's `auto` is fp32 here, whatever the machine. Tests of bf16 ask for it."""
    import torch

    from runtime import ranks

    with ranks.joined(), patch("runtime.device.has_native_bf16", torch.cuda.is_available):
        yield


@pytest.fixture(scope="session")
def public_data():
    if "SGT_TEST_DATA" not in os.environ:
        pytest.skip("SGT_TEST_DATA does not name a folder of public sample files")
    return Path(os.environ["SGT_TEST_DATA"])


@pytest.fixture(scope="session")
def smollm():
    from huggingface_hub import snapshot_download

    try:
        return snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "*.safetensors"])
    except OSError as error:
        pytest.skip(f"SmolLM2 cannot be downloaded: {error}")


@pytest.fixture(scope="session")
def hybrid_folder(tmp_path_factory):
    """A random two-layer Qwen3 with our template, as `sft.py --switch bare` would save it."""
    from helpers import save_hybrid

    return save_hybrid(tmp_path_factory.mktemp("hybrid"))


@pytest.fixture(scope="session")
def hybrid(hybrid_folder):
    from weights import checkpoint

    return checkpoint.read(hybrid_folder)


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A folder with the tiny task's data/ and a short sft/ run, which has learned the reply format."""
    import prepare
    import sft
    from helpers import command

    folder = tmp_path_factory.mktemp("trained")
    command(prepare, preset="tiny", out=folder / "data", sft_size=1500, prompts_size=90, test_size=30)
    command(sft, preset="tiny", data=folder / "data/sft.jsonl", out=folder / "sft", batch_tokens=512)
    return folder


@pytest.fixture
def kernels(monkeypatch):
    """Send CPU tensors through the Triton kernels too."""
    pytest.importorskip("triton", "3.7")  # 3.6 cannot interpret a loop with run-time bounds
    monkeypatch.setattr("ops.use_triton", lambda x: True)


@pytest.fixture
def server():
    """A chat server on loopback. Set `respond` to a function from a request to a completion, or to a status."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.reply(200, {"data": httpd.models})

        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            httpd.requests.append(request)
            httpd.authorization, httpd.headers = self.headers["Authorization"], self.headers
            status, body = 200, httpd.respond(request)
            if isinstance(body, int):  # as some servers do, the error repeats the key
                status, body = body, {"error": {"message": f"trouble with {httpd.authorization}"}}
            self.reply(status, body)

        def reply(self, status, body):
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("retry-after-ms", "1")
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as httpd:
        httpd.socket.listen(64)
        httpd.models = [{"id": "base"}]
        httpd.requests, httpd.url = [], f"http://127.0.0.1:{httpd.server_port}/v1"
        Thread(target=httpd.serve_forever, args=[0.01], daemon=True).start()
        yield httpd
        httpd.shutdown()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The data sets of tests/hub.py, in place of the hub's."""
    from hub import make

    make(tmp_path / "hub")
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda repo, **options: tmp_path / "hub" / repo)
    return tmp_path / "hub"


@pytest.fixture(scope="session")
def converter():
    if not (os.environ.get("SGT_GGUF_CONVERTER") and shutil.which("llama-server")):
        pytest.skip("needs llama-server on the PATH, and convert_hf_to_gguf.py named in SGT_GGUF_CONVERTER")
    return Path(os.environ["SGT_GGUF_CONVERTER"])
