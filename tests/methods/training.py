"""Every stage of a method through the real loop and DeepSpeed, in one process and without Ray."""

import tempfile

import torch

import vrec.methods
from tests import tiny
from vrec.inference import ready_for_inference
from vrec.methods import find_method
from vrec.methods.interface import Facts, FitStage, MapStage
from vrec.tensors import moved
from vrec_platform.compute import ComputeSettings
from vrec_platform.storage import Storage
from vrec_platform.train.checkpoints import Checkpoints
from vrec_platform.train.loop import Decision, Training, Validation


def outputs_of(name, settings, catalogue, rows, more_methods, **compute):
    """Each stage's output, by name. It runs in a process that has joined a group."""
    vrec.methods.__path__.append(more_methods)
    outputs, compute = {}, ComputeSettings(**{"device": "cpu", "precision": "fp32"} | compute)
    for stage in find_method(name)(**settings).stages(Facts(has_categories=False), seed=0):
        inputs = tiny.inputs(catalogue, **{need: (rows | outputs)[need] for need in stage.needs})
        if isinstance(stage, FitStage):
            outputs[stage.name] = stage.fit(inputs).tensors
        elif isinstance(stage, MapStage):
            mapper, device = stage.mapper(inputs), torch.device(compute.device)
            ready_for_inference(mapper, device, compute.dtype)
            with torch.no_grad():
                results = moved(mapper(moved(stage.rows(inputs), device)), "cpu")
            outputs[stage.name] = stage.finish(inputs, results).tensors
        else:
            with tempfile.TemporaryDirectory() as folder:
                checkpoints = Checkpoints(Storage(folder), stage.name, keep=1)
                training = Training(
                    stage, inputs, compute, Validation(5, 64), checkpoints, lambda *_: Decision.CONTINUE
                )
                outputs[stage.name] = training.run().weights
    return {stage: {key: value.numpy() for key, value in output.items()} for stage, output in outputs.items()}
