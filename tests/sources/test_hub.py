import os
import subprocess
import sys

LOAD = """
from hvexport.options.model import ModelOptions
from hvexport.sources.timm import timm_model
timm_model("resnet18.a1_in1k", ModelOptions())
"""


def test_a_huge_timeout_still_reaches_the_hub(http_server, tmp_path):
    http_server.status = 404
    settings = {
        "HF_ENDPOINT": http_server.url,
        "HF_HOME": str(tmp_path),
        "HF_HUB_ETAG_TIMEOUT": str(10**9),
        "HF_HUB_OFFLINE": "0",
    }
    subprocess.run([sys.executable, "-c", LOAD], env=os.environ | settings, check=False)
    assert any("timm/resnet18.a1_in1k" in path for path in http_server.requests)
