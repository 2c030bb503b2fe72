"""A bundle with other neurons first, to show what choosing the resident ones is worth."""

from contextlib import suppress
from pathlib import Path
from shutil import copyfile

import numpy as np
from msgspec.structs import replace

from ...runtime.bundle.manifest import MANIFEST, PLACEMENT, part_file
from ...runtime.bundle.reader import Bundle
from ...runtime.placement.stored import Placement
from ...runtime.system.errors import HotcoldError
from ...runtime.system.files import sha256, write_json
from ...runtime.system.progress import track
from ...runtime.system.tensor_files import map_tensors, write_tensors
from ..quantizing.quantizer import reordered
from ..storage.staging import claim, fingerprint, staged


def shuffled_bundle(root: Path, bundle: Bundle, placement: Placement) -> Path:
    """Each layer keeps as many neurons in RAM as in `placement`, but chosen at random.

    Those on either side stay hottest first, so that their reads still merge well.
    """
    spec, manifest = bundle.spec, bundle.manifest
    on_disk = [choice.disk_neurons for choice in placement.choices if choice.cut]
    wanted, folder = fingerprint(manifest.fingerprint, on_disk), root / "shuffled"
    with claim(folder, "bundle", MANIFEST):
        with suppress(HotcoldError):
            if Bundle(folder).manifest.fingerprint == wanted:
                write_json(folder / PLACEMENT, placement)
                return folder
        with staged(folder, wanted, MANIFEST) as partial:
            files, random = dict(manifest.files), np.random.default_rng(0)
            layers = zip(spec.ffn_parts, spec.ffns, on_disk, strict=True)
            spilled = {part_file(part): (ffn, count) for part, ffn, count in layers if count}
            for name in track(manifest.files, "Choosing resident neurons at random"):
                if name not in spilled:
                    copyfile(bundle.folder / name, partial / name)
                    continue
                ffn, count = spilled[name]
                runs = np.arange(ffn.neurons).reshape(-1, ffn.expert_run)
                cold = random.permutation(len(runs)) < count // ffn.expert_run
                order = np.concatenate([runs[~cold], runs[cold]]).ravel()
                write_tensors(partial / name, reordered(map_tensors(bundle.folder / name), order))
                size, digest = (partial / name).stat().st_size, sha256(partial / name)
                files[name] = replace(files[name], bytes=size, sha256=digest)
            write_json(partial / PLACEMENT, placement)
            write_json(partial / MANIFEST, replace(manifest, fingerprint=wanted, files=files))
    return folder
