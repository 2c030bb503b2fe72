"""`plan` on a folder of published models' configs: `make test-configs CONFIGS=FOLDER`.

Each is FOLDER/NAME/config.json. Its parameters are counted beside transformers' text model.
"""

import json
import sys
from pathlib import Path

import current
from hotcold import pipeline
from hotcold.runtime import HotcoldError


def main(folder):
    differences, paths = [], sorted(Path(folder).glob("*/config.json"))
    for path in paths:
        try:
            counted = pipeline.plan(path.parent)["parameters"]
        except HotcoldError as error:
            print(f"{path.parent.name}: {str(error).partition('. ')[0]}")
            continue
        differences.append(counted / current.text_parameters(json.loads(path.read_text())) - 1)
        print(f"{path.parent.name}: {counted:,} parameters, {differences[-1]:+.3%}", flush=True)
    worst = max(map(abs, differences))
    print(f"{len(differences)} of {len(paths)} are accepted, and differ by at most {worst:.3%}.")
    return worst > 0.001


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
