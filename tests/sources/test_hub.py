import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

LOAD = """
from hvexport.options.model import ModelOptions
from hvexport.sources.timm import timm_model
timm_model("resnet18.a1_in1k", ModelOptions())
"""


def test_a_huge_timeout_still_reaches_the_hub(tmp_path):
    asked = []

    class EmptyHub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            asked.append(self.path)
            self.send_error(404)

    with HTTPServer(("127.0.0.1", 0), EmptyHub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        settings = {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "HF_HOME": str(tmp_path),
            "HF_HUB_ETAG_TIMEOUT": str(10**9),
            "HF_HUB_OFFLINE": "0",
        }
        subprocess.run([sys.executable, "-c", LOAD], env=os.environ | settings, check=False)
        hub.shutdown()
    assert any("timm/resnet18.a1_in1k" in path for path in asked)
