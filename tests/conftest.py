import gc
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import hvexport  # noqa: F401  (switches telemetry off before a test imports a runtime)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def data_folder():
    """Real photos (`data/`) and trained weights (`weights/`), which the project does not ship."""
    folder = os.environ.get("HVEXPORT_TEST_DATA")
    if not folder:
        pytest.skip("set HVEXPORT_TEST_DATA to a folder of photos and weights")
    return Path(folder)


@pytest.fixture(scope="session")
def colour_images(tmp_path_factory):
    """Keywords for `build` that calibrate and judge the model in `hybrids` on separate photos."""
    import hybrids

    folder = tmp_path_factory.mktemp("colours")
    return {
        "calibration": hybrids.write_images(folder / "calibration", 5, seed=1),
        "val": hybrids.write_images(folder / "val", 15, seed=2),
        "size": hybrids.SIZE,
        "threads": 1,
    }


@pytest.fixture(scope="module")
def brief_benchmarks():
    """Benchmarks still run, but no test depends on who wins, so they need not be long."""
    from hvexport.build import benchmark, search
    from hvexport.runtime.bench.timing import time_interleaved

    def brief(candidates, seconds, **options):
        return time_interleaved(candidates, 0, min_runs=1, pause=0, **options)

    with pytest.MonkeyPatch.context() as patch:
        for module in (benchmark, search):
            patch.setattr(module, "time_interleaved", brief)
        yield


@pytest.fixture(scope="session", autouse=True)
def quiet_machine():
    """Tests share their cores, and no result may depend on that. Some put the real probe back."""
    from hvexport.runtime import contention

    probe = contention._share_of_cores
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(contention, "_share_of_cores", lambda threads: 1.0)
        yield probe


@pytest.fixture
def busy_machine(monkeypatch):
    from hvexport.runtime import contention

    monkeypatch.setattr(contention, "_share_of_cores", lambda threads: 0.25)
    contention._was_busy.cache_clear()
    yield
    contention._was_busy.cache_clear()


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """Keeps the records of test builds out of the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HVEXPORT_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="module", autouse=True)
def small_heap():
    """A build collects garbage many times, and would walk all that earlier modules left cached."""
    gc.collect()
    gc.freeze()


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        server = self.server
        server.requests.append(self.path)
        self.send_response(server.status)
        if server.gives_length:
            self.send_header("Content-Length", str(len(server.body)))
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.server.before_body()
        self.wfile.write(self.server.body[: self.server.cut])

    def log_message(self, *_):
        pass


@pytest.fixture
def http_server(monkeypatch):
    """Answers every path with its `status` and `body`, and records the paths in `requests`."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.status, server.body = [], 200, b""
        server.cut, server.gives_length, server.before_body = None, True, lambda: None
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()
