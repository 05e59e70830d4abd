"""Subjects of transformers models that are built in memory."""

import copy

from compiler.data.preprocessing import Preprocessors
from compiler.frontend.checkpoints import tasks
from compiler.frontend.checkpoints.checkpoint import Checkpoint
from compiler.frontend.replica import eval_replica
from compiler.generation.subjects import subject_from_checkpoint


def subject_from_transformers(model, processor, variant):
    """The model is left unchanged. Without a processor, inputs are made by parameter name."""
    task = variant.source.task or tasks.infer_task(model.config, type(model).__name__)
    replica = eval_replica(model)
    configs = {}
    for module in replica.modules():
        if hasattr(module, "config"):
            module.config = copy.deepcopy(module.config, configs)
    return subject_from_checkpoint(Checkpoint(replica, task, Preprocessors.of(processor)), variant)
