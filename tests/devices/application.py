"""Runs on the device: `application.py BUNDLE IMAGE...` prints each candidate's scores as JSON."""

import json
import sys

folder, *images = sys.argv[1:]
sys.path[0] = f"{folder}/bench.pyz"

import hvexport  # noqa: E402
from hvexport.runtime.bundle.execution import how_it_ran  # noqa: E402
from hvexport.runtime.bundle.folder import Bundle  # noqa: E402

bundle, found = Bundle(folder), {}
for item in bundle.manifest.kept:
    model = hvexport.load(bundle, item.target, threads=1, candidate=item.name)
    scores = model(model.preprocess(*images)).tolist()
    ran = how_it_ran(item, model.session, bundle.samples()[0][0])
    found[item.key] = {"scores": scores, "int8_share": ran.int8_share, **model.session.facts}
print(json.dumps(found))
