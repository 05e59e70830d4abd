"""Bundles of tiny transformers models, made by the steps that the pipeline runs."""

import compiler
from compiler import conversion
from compiler.bundle.writing import complete_bundle
from compiler.frontend.pretrained import subject_from_transformers
from compiler.spec.variant import Options
from compiler.targets.programs import write_programs


def bundle_of(model, processor, folder, **keys):
    options = Options(**keys)
    return written(subject_from_transformers(model, processor, options), options, folder)


def written(subject, options, folder):
    exported = conversion.export(subject, conversion.quantize(subject, options))
    lowered = write_programs(exported.graphs, options, folder)
    verification = conversion.verify(exported, lowered, folder, options, folder / "reproducer")
    complete_bundle(folder, exported, lowered, verification, options, {})
    return compiler.load_bundle(folder)
