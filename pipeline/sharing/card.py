"""A shared bundle's model card. Text from a manifest or another card goes only in code spans."""

from urllib.parse import quote

import msgspec
from huggingface_hub import ModelCardData

from ...runtime.bundle.manifest import Manifest
from ...runtime.placement.budget import show_size
from ..sources.hub import hub_source
from .licence import Licence


def model_card(repository: str, manifest: Manifest, licence: Licence) -> str:
    source = hub_source(manifest)
    metadata = ModelCardData(
        library_name="hotcold",
        tags=["hotcold"],
        pipeline_tag=None if manifest.spec.has_encoder else "text-generation",
        base_model=source,
        base_model_relation="quantized" if source else None,
        license_name=licence.name,
        license_link=licence.link,
    )
    metadata["license"] = licence.ids if licence.ids[1:] else next(iter(licence.ids), None)
    return f"""---
{metadata.to_yaml()}
---

# {_code(repository.partition("/")[2])}

A hotcold bundle: a language model laid out to run fast on an ordinary PC, with or without a GPU.
It runs in hotcold only, not in transformers or llama.cpp.

{_facts(manifest)}

## How to run it

With hotcold installed, the first command downloads it and starts a chat, and the second serves it.
Neither needs torch.

```sh
hotcold run {repository}
hotcold serve {repository}
```

## Quality

{_quality(manifest)}

## Licence

{_terms(licence, source)}
"""


def _facts(manifest: Manifest) -> str:
    source, made = hub_source(manifest), _code(manifest.model)
    made = _linked(made, source) if source else f"{made}, a local checkpoint"
    size = show_size(sum(file.bytes for file in manifest.files.values()))
    skipping = "calibrated to skip neurons" if manifest.is_calibrated else "none, as it is dense"
    facts = {
        "Source": made + (f", at commit {_code(manifest.commit)}" if manifest.commit else ""),
        "Activation": manifest.activation and f"{_code(manifest.activation)}, not the source's",
        "Size": f"{manifest.spec.parameters / 1e6:,.0f}M parameters in {size}",
        "Weights": _code(manifest.weights),
        "Skipping": skipping,
        "Calibration": _calibration(manifest),
        "Longest context": f"{manifest.spec.max_context:,} tokens",
        "Bundle format": f"version {manifest.version}",
    }
    return "\n".join(f"- **{name}:** {fact}" for name, fact in facts.items() if fact)


def _calibration(manifest: Manifest) -> str | None:
    if not (done := manifest.calibration):
        return None
    text = "hotcold's built-in text" if done.sources == [] else "text that was not recorded"
    text = ", ".join(map(_code, dict.fromkeys(done.sources or ()))) or text
    return f"{done.tokens:,} tokens of {text}, with a KL budget of {done.max_kl:g} for skipping"


def _quality(manifest: Manifest) -> str:
    if not (measured := manifest.against_float):
        return "No KL divergence from the source was measured for this bundle."
    exact = manifest.exact_share is not msgspec.UNSET
    reference = "the quantised source's own values" if exact else "the float model"
    interval = "no interval was recorded"
    if measured.kl_interval:
        interval = "95% interval: {:.4f} to {:.4f}".format(*measured.kl_interval)
    text = measured.text_fingerprint
    return (
        f"- **KL divergence from {reference}:** {measured.kl:.4f} ({interval})\n"
        f"- **Top-1 agreement:** {measured.top1_agreement:.1%}\n"
        f"- **Text:** {measured.tokens:,} held-out tokens, "
        f"{f'with the fingerprint {_code(text)}' if text else 'whose fingerprint was not recorded'}"
        "\n\nKL is how far its predictions of the next token are from the source's, in nats, with "
        "rounding and skipping both counted. 0 is no difference. Two figures compare only if "
        "their texts have the same fingerprint."
    )


def _terms(licence: Licence, source: str | None) -> str:
    other = licence.repository
    card = "The source's card"
    if other and other != source:
        card = f"The card of {_linked(_code(other), other)}"
    stated = ", ".join(map(_code, licence.ids))
    stated += f" ({_code(licence.name)})" if licence.name else ""
    lines = [f"{card} states {stated.strip() or 'no licence'}."]
    if licence.link and licence.link not in licence.files:
        lines.append(f"It refers to <{licence.link}>.")
    if licence.files:
        links = ", ".join(f"[{_code(name)}]({quote(name)})" for name in licence.files)
        lines.append(f"These files come from there, unchanged: {links}.")
    lines.append("This bundle is a modified form of the source's weights, and their terms apply.")
    return "\n".join(lines)


def _linked(text: str, repository: str) -> str:
    return f"[{text}](https://huggingface.co/{quote(repository)})"


def _code(text: str) -> str:
    return "`" + " ".join(text.replace("`", "'").split()) + "`"
