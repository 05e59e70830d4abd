"""Bundles of tiny transformers models, made by the steps that the pipeline runs."""

import compiler
from compiler import conversion
from compiler.bundle.writing import complete_bundle
from compiler.spec.manifest import Source
from compiler.spec.variant import Variant
from tests.subjects import subject_from_transformers


def bundle_of(model, processor, folder, **keys):
    variant = Variant.of(**keys)
    return written(subject_from_transformers(model, processor, variant), variant, folder)


def written(subject, variant, folder):
    exported = conversion.export(subject, conversion.quantize(subject, variant))
    lowered = conversion.lower(exported, variant, folder)
    verification = conversion.verify(exported, lowered, folder, variant, folder / "reproducer")
    for device in variant.target.deploy:
        lowered = conversion.deploy(exported, lowered, folder, variant, device, folder)
    complete_bundle(folder, exported, lowered, verification, variant, Source())
    return compiler.load_bundle(folder)
