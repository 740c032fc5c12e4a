"""The commands and the Python API.

Typer derives command and option names from identifiers, so a rename can change the interface. Extend these tables when
a command, option or parameter is added. Changing or removing an entry breaks users' scripts.
"""

import inspect

import pytest
import typer

import glaucofed
from glaucofed.cli import app

# Brackets mark an optional option, `=` a default, `|` choices, and `...` an option or argument that can be repeated.
METHOD_OPTION = "[--method=network(network|hough|saliency|saliency-cnn)]"
COMMANDS = {
    "": "[--version]",
    "demo": "[--out=runs/demo] [--device=auto]",
    "simulate": "DATA --out= [--study=] [--preset=(standard|full)] [--backbone=] "
    "[--protocol=(holdout|kfold|leave-one-out|transfer)] [--folds=] [--arms=] [--strategy=] [--rounds=] [--seed=] "
    "[--name=] [--hospital=...] [--test-only=...] [--subgroup=...] [--weights=] [--initial-model=] [--random-weights] "
    "[--device=auto] [--engine=in-process(in-process|ray)] [--tensorboard]",
    "report": "RUN... [--out=]",
    "check": "SITE [--out=]",
    "locate": f"PHOTO_OR_FOLDER... --out= {METHOD_OPTION}",
    "train-localizer": f"DISCS --out= {METHOD_OPTION} [--hold-out=] [--steps=6000] [--device=auto]",
    "measure": "PHOTO_OR_FOLDER... --out= [--overlays=] [--weights=] [--device=auto]",
    "train-segmenter": "DATASET... --out= [--hold-out=] [--steps=1500] [--device=auto]",
    "datasets": "",
    "datasets list": "",
    "datasets fetch": "NAME... --out=",
    "predict": "MODEL PHOTO_OR_FOLDER... --out= [--heatmaps=] [--device=auto]",
    "evaluate": "MODEL SITE [--unseen-by=...] [--out=] [--state=] [--device=auto]",
    "refer": "MODEL SITE --out= [--device=auto]",
    "calibrate": "MODEL SITE --out= [--sensitivity=] [--specificity=] [--prevalence=] [--state=] [--device=auto]",
    "finetune": "MODEL SITE --out= [--state=] [--device=auto]",
    "screen": "MODEL [--port=0] [--device=auto]",
    "export": "MODEL [--out=]",
    "server": "",
    "server init": "DIR --host= [--port=8443]",
    "server add-site": "DIR NAME --out=",
    "server register": "DIR NAME KEY",
    "server remove-site": "DIR NAME",
    "server renew": "DIR [--host=] [--port=]",
    "server start": "DIR [--listen=]",
    "server run": "DIR --out= [--study=] [--preset=(standard|full)] [--backbone=] "
    "[--protocol=(holdout|kfold|leave-one-out|transfer)] [--folds=] [--rounds=] [--seed=] [--name=] [--hospital=...] "
    "[--weights=] [--initial-model=] [--deadline=1800] [--grace=120] [--tensorboard]",
    "server evaluate": "DIR MODEL --out= [--name=] [--hospital=...] [--smallest-group=] [--deadline=1800] "
    "[--grace=120]",
    "server status": "DIR",
    "client": "",
    "client enroll": "KIT [--state=]",
    "client check": "KIT --data= [--state=] [--device=auto]",
    "client start": "KIT --data= [--state=] [--device=auto] [--tensorboard]",
    "client approvals": "[--state=]",
    "client approve": "[ID] [--state=]",
    "client decline": "[ID] [--state=]",
    "client purge": "[--state=]",
}
# A trailing `=` marks a parameter that has a default.
FUNCTIONS = {
    "calibrate": "model, site, out, *, sensitivity=, specificity=, prevalence=, machine=, progress=",
    "check": "site, *, out=, machine=, progress=",
    "demo": "out=, *, machine=, progress=",
    "evaluate": "model, site, *, unseen_by=, out=, machine=, progress=",
    "export": "model, out=, *, progress=",
    "fetch_datasets": "names, out, *, progress=",
    "finetune": "model, site, out, *, machine=, progress=",
    "list_datasets": "",
    "locate": "photographs, *, out=, method=, progress=",
    "measure": "photographs, *, out=, overlays=, weights=, machine=, progress=",
    "patients_seen": "model, site, *, machine=",
    "predict": "model, photographs, *, out=, heatmaps=, machine=, progress=",
    "refer": "model, site, *, out=, machine=, progress=",
    "register_backbone": "name, *, input_size=, grad_cam_layer=",
    "register_loss": "name",
    "register_strategy": "name",
    "report": "runs, *, out=",
    "screen": "model, *, port=, machine=, progress=",
    "simulate": "data, out, *, study=, subgroups=, test_only=, engine=, tensorboard=, machine=, progress=, **settings",
    "train_localizer": "discs, out, *, method=, hold_out=, steps=, machine=, progress=",
    "train_segmenter": "datasets, out, *, hold_out=, steps=, machine=, progress=",
}
PROGRESS_METHODS = {
    "note": "self, text",
    "stage": "self, text",
    "update": "self, task, done, total",
    "track": "self, task, items",
}
PLUGIN_CLASSES = ("Loss", "Strategy", "TrainState")
MODEL_FIELDS = {
    "Machine": "device mixed_precision weights initial_model cache state",
    "Study": "preset seed protocol arms folds core_hospital margin matrix split backbone pretrained input_size "
    "localizer crop_diameters smallest_group exact_report forest_trees training augmentation federation finetuning "
    "privacy name hospitals split_seed scoring",
}


def format_command_parameter(parameter, context):
    if parameter.param_type_name == "argument":
        return parameter.make_metavar(context)
    usage = "/".join(parameter.opts + parameter.secondary_opts)
    if not parameter.is_flag:
        usage += f"={'' if parameter.default is None else parameter.default}"
    if choices := getattr(parameter.type, "choices", None):
        usage += f"({'|'.join(choices)})"
    if parameter.multiple:
        usage += "..."
    return usage if parameter.required else f"[{usage}]"


def iterate_command_usages(command, names=()):
    context = typer.Context(command)
    yield " ".join(names), " ".join(format_command_parameter(parameter, context) for parameter in command.params)
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from iterate_command_usages(subcommand, (*names, name))


def format_signature(function):
    parameters = []
    for parameter in inspect.signature(function).parameters.values():
        default = parameter.empty if parameter.default is parameter.empty else None
        parameters.append(inspect.Parameter(parameter.name, parameter.kind, default=default))
    return str(inspect.Signature(parameters)).strip("()").replace("=None", "=")


def test_commands_and_options():
    assert dict(iterate_command_usages(typer.main.get_command(app))) == COMMANDS


def test_exported_names():
    assert set(glaucofed.__all__) == {"GlaucofedError", "Progress", *PLUGIN_CLASSES, *MODEL_FIELDS, *FUNCTIONS}
    assert issubclass(glaucofed.GlaucofedError, Exception)


def test_function_parameters():
    assert {name: format_signature(getattr(glaucofed, name)) for name in FUNCTIONS} == FUNCTIONS


def test_progress_method_parameters():
    assert {name: format_signature(getattr(glaucofed.Progress, name)) for name in PROGRESS_METHODS} == PROGRESS_METHODS


@pytest.mark.parametrize("class_name", MODEL_FIELDS)
def test_model_fields(class_name):
    assert set(getattr(glaucofed, class_name).model_fields) == set(MODEL_FIELDS[class_name].split())
