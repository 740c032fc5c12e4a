"""Hospitals train a glaucoma detector together without sharing a photograph."""

from glaucofed.api.datasets import fetch_datasets, list_datasets
from glaucofed.api.images import check, locate, measure, train_localizer, train_segmenter
from glaucofed.api.models import calibrate, evaluate, export, finetune, patients_seen, predict, refer, screen
from glaucofed.api.studies import demo, report, simulate
from glaucofed_common.core.errors import GlaucofedError
from glaucofed_common.core.progress import Progress
from glaucofed_common.core.state import TrainState
from glaucofed_common.losses import Loss, register_loss
from glaucofed_common.settings.backbones import register_backbone
from glaucofed_common.settings.machine import Machine
from glaucofed_common.settings.study import Study
from glaucofed_common.strategies import Strategy, register_strategy

__all__ = [
    "GlaucofedError",
    "Loss",
    "Machine",
    "Progress",
    "Strategy",
    "Study",
    "TrainState",
    "calibrate",
    "check",
    "demo",
    "evaluate",
    "export",
    "fetch_datasets",
    "finetune",
    "list_datasets",
    "locate",
    "measure",
    "patients_seen",
    "predict",
    "refer",
    "register_backbone",
    "register_loss",
    "register_strategy",
    "report",
    "screen",
    "simulate",
    "train_localizer",
    "train_segmenter",
]
