import json
from dataclasses import asdict


def write_edits(edits, path):
    path.write_text("".join(json.dumps(asdict(edit)) + "\n" for edit in edits))
