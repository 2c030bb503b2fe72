"""A bundle with other neurons first, to show what choosing the resident ones is worth."""

from contextlib import suppress
from pathlib import Path
from shutil import copyfile

import numpy as np
from msgspec.structs import replace

from ...runtime.bundle import Bundle
from ...runtime.errors import HotcoldError
from ...runtime.files import sha256, write_json
from ...runtime.manifest import MANIFEST, PLACEMENT, part_file
from ...runtime.placement import Placement
from ...runtime.progress import track
from ...runtime.tensor_files import map_tensors, write_tensors
from ..encoding import reordered
from ..staging import claim, fingerprint, staged


def shuffled_bundle(root: Path, bundle: Bundle, placement: Placement) -> Path:
    """Each layer keeps as many neurons in RAM as in `placement`, but chosen at random.

    Those on either side stay hottest first, so that their reads still merge well.
    """
    model, manifest = bundle.architecture, bundle.manifest
    on_disk = [choice.disk_neurons for choice in placement.choices if choice.cut]
    wanted, folder = fingerprint(manifest.fingerprint, on_disk), root / "shuffled"
    with claim(folder, "bundle", MANIFEST):
        with suppress(HotcoldError):
            if Bundle(folder).manifest.fingerprint == wanted:
                write_json(folder / PLACEMENT, placement)
                return folder
        with staged(folder, wanted, MANIFEST) as partial:
            files, random = dict(manifest.files), np.random.default_rng(0)
            layers = dict(zip(map(part_file, model.decoder_parts), on_disk, strict=True))
            for name in track(manifest.files, "Choosing resident neurons at random"):
                if not layers.get(name):
                    copyfile(bundle.folder / name, partial / name)
                    continue
                runs = np.arange(model.neurons).reshape(
                    -1, model.expert_run if model.experts else 1
                )
                cold = random.permutation(len(runs)) < layers[name] // runs.shape[1]
                order = np.concatenate([runs[~cold], runs[cold]]).ravel()
                write_tensors(partial / name, reordered(map_tensors(bundle.folder / name), order))
                size, digest = (partial / name).stat().st_size, sha256(partial / name)
                files[name] = replace(files[name], bytes=size, sha256=digest)
            write_json(partial / PLACEMENT, placement)
            write_json(partial / MANIFEST, replace(manifest, fingerprint=wanted, files=files))
    return folder
