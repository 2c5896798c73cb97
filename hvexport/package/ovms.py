"""A model repository for OpenVINO Model Server."""

from hvexport.package.base import Format, Writer
from hvexport.package.choice import for_server
from hvexport.runtime.backends.base import MODEL, WEIGHTS
from hvexport.runtime.backends.openvino.backend import OpenVinoBackend
from hvexport.runtime.bundle.manifest import Candidate
from hvexport.runtime.records import dumps


class OvmsRepository(Format):
    name = "ovms"
    description = "a model repository for OpenVINO Model Server"
    targets = (OpenVinoBackend.name,)

    def write(self, writer: Writer, target: str | None) -> Candidate:
        from hvexport.runtime.backends.openvino.session import cpu_properties

        chosen, name = for_server(writer.bundle.manifest, self), writer.name
        writer.copy_files(chosen, f"{name}/1", (MODEL, WEIGHTS))
        writer.write_labels(f"{name}/labels.txt")
        config = {
            "name": name,
            "base_path": name,  # the server resolves it against the folder of config.json
            "target_device": "CPU",
            "plugin_config": cpu_properties(chosen.settings, None),
        }
        writer.write("config.json", dumps({"model_config_list": [{"config": config}]}) + "\n")
        writer.render("README.md", "servers/ovms.md", candidate=chosen)
        return chosen
