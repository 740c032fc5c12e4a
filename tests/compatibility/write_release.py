"""Write the archives in this directory. It runs against a release's source, not the current one: see README.md."""

import hashlib
import importlib
import json
import multiprocessing
import os
import shutil
import socket
import sys
import tarfile
import tempfile
import time
from contextlib import chdir, suppress
from pathlib import Path

import tomli_w

import glaucofed

ARCHIVE_DIRECTORY = Path(__file__).resolve().parent
SIMULATED_STUDY = {
    "backbone": "test_efficientnet",
    "input_size": 32,
    "split": [2, 1, 1],
    "smallest_group": 2,
    "training": {"steps_per_round": 8, "learning_rate": 0.01},
    "federation": {"rounds": 3},
    "finetuning": {"rounds": 1},
}
PRIVATE_STUDY = {
    "backbone": "test_efficientnet",
    "input_size": 32,
    "split": [2, 1, 1],
    "arms": ["federated"],
    "federation": {"rounds": 3},
    "privacy": {"epsilon": 4},
}
SITE_DIRECTORIES = {"north": "hospitals/north", "south": "hospitals/south", "west": "west"}


class InterruptAfterFirstRound(glaucofed.Progress):
    def update(self, task, done, total):
        if task.endswith("core model") and done == 1:
            raise KeyboardInterrupt


def write_inputs():
    import numpy as np
    import timm
    import torch
    from PIL import Image
    from pydicom import Dataset, uid
    from safetensors.torch import save_file

    from glaucofed_simulations.synthetic.eyes import Camera, draw_eye
    from glaucofed_simulations.synthetic.hospitals import SyntheticHospital

    camera, hospitals = Camera(disc_share=0.12, crops=True), Path("hospitals")
    SyntheticHospital(name="north", patients=32, camera=camera).write(hospitals)
    SyntheticHospital(name="south", patients=24, camera=camera, filing="named folders").write(hospitals)
    SyntheticHospital(name="west", patients=48, camera=camera).write(Path())

    Path("images").mkdir()
    rng = np.random.default_rng(0)
    for index, suffix in enumerate(["jpg", "jpg", "png", "tif", "bmp"]):
        eye = draw_eye(rng, Camera() if suffix == "jpg" else camera, glaucoma=index % 2 == 0)
        Image.fromarray(eye.pixels).save(f"images/{index}.{suffix}")
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(draw_eye(rng, Camera(), glaucoma=True).pixels).save("images/rotated.jpg", exif=exif)
    dicom = Dataset()
    dicom.SOPClassUID, dicom.Modality = uid.OphthalmicPhotography8BitImageStorage, "OP"
    dicom.set_pixel_data(draw_eye(rng, camera, glaucoma=False).pixels, "RGB", 8)
    dicom.save_as("images/5.dcm", enforce_file_format=True)

    # Random weights, with BatchNorm statistics from the images so that the features are not constant.
    torch.manual_seed(1234)
    backbone = timm.create_model(SIMULATED_STUDY["backbone"], num_classes=0)
    pixels = np.stack([Image.open(path).resize((32, 32)) for path in sorted(hospitals.rglob("*.jpg"))])
    with torch.no_grad():
        for _ in range(50):
            backbone((torch.tensor(pixels).permute(0, 3, 1, 2) / 255 - 0.45) / 0.225)
    save_file(backbone.state_dict(), "weights.safetensors")
    Path("simulated.toml").write_text(tomli_w.dumps(SIMULATED_STUDY))
    Path("private.toml").write_text(tomli_w.dumps(PRIVATE_STUDY))


def write_simulations(machine):
    options = {"study": "inputs/simulated.toml", "machine": machine}
    glaucofed.simulate("inputs/hospitals", "finished", **options)
    with suppress(KeyboardInterrupt):
        glaucofed.simulate("inputs/hospitals", "interrupted", progress=InterruptAfterFirstRound(), **options)
    assert Path("interrupted/models/core.checkpoint").exists()
    if hasattr(glaucofed, "finetune"):
        glaucofed.finetune("finished/models/core.safetensors", "inputs/west", "adapted.safetensors", machine=machine)


def start_command(*arguments, exit_after_first_round=False):
    """Run the command in a forked process, which does not import torch again."""
    import glaucofed_server.rounds as rounds
    from glaucofed import cli

    def run_main():
        if exit_after_first_round:
            save = rounds.save_checkpoint
            rounds.save_checkpoint = lambda *values: (save(*values), os._exit(0))
        sys.argv[1:] = arguments
        cli.main()

    process = multiprocessing.get_context("fork").Process(target=run_main, daemon=True)
    process.start()
    return process


def run_command(*arguments, check=True, **options):
    process = start_command(*arguments, **options)
    process.join()
    assert process.exitcode == 0 or not check, arguments
    return process.exitcode


def write_deployment():
    """Return the epsilon that each site has spent."""
    from glaucofed_client.policy import Policy
    from glaucofed_client.privacy.budget import Budget, epsilon_of

    for module in ("client.runtime.node", "server.runtime.deployed_study", "server.runtime.serving"):
        importlib.import_module(f"glaucofed_{module}")  # once, before the forks
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = str(listener.getsockname()[1])
    run_command("server", "init", "coordinator", "--host", "127.0.0.1", "--port", port)
    for name in [*SITE_DIRECTORIES, "revoked"]:
        run_command("server", "add-site", "coordinator", name, "--out", f"{name}.kit")
        run_command("client", "enroll", f"{name}.kit", "--state", f"state-{name}")
        run_command("server", "register", "coordinator", name, f"state-{name}/site.pub")
        with Path(f"state-{name}/policy.toml").open("a") as policy:
            policy.write("epsilon_limit = 7\n")
    run_command("server", "remove-site", "coordinator", "revoked")
    processes = [start_command("server", "start", "coordinator", "--listen", "127.0.0.1")]
    while run_command("server", "status", "coordinator", check=False):
        time.sleep(1)
    for name, directory in SITE_DIRECTORIES.items():
        options = "--data", f"inputs/{directory}", "--state", f"state-{name}"
        processes.append(start_command("client", "start", f"{name}.kit", *options))
    study = "server", "run", "coordinator", "--study", "inputs/private.toml", "--weights", "inputs/weights.safetensors"
    run_command(*study, "--out", "deployed-finished")
    run_command(*study, "--out", "deployed-interrupted", exit_after_first_round=True)
    for process in reversed(processes):
        process.terminate()
        process.join()
    return {
        name: epsilon_of(Budget(Path(f"state-{name}/privacy-spent.json"), Policy()).charges.values(), 1e-5)
        for name in SITE_DIRECTORIES
    }


def collect_expected_values(machine):
    from glaucofed_client.photographs.cache import CropCache

    study, models = (
        glaucofed.Study(),
        sorted(Path().glob("[!i]*/**/*.safetensors")) + list(Path().glob("*.safetensors")),
    )
    cache = CropCache(machine.cache, study.crop_diameters, study.localizer)
    crops = {path.name: cache.prepare(path) for path in sorted(Path("inputs/images").iterdir())}
    core_model = "finished/models/core.safetensors"
    return {
        "digests": {name: crop.digest for name, crop in crops.items() if hasattr(crop, "digest")},
        "patients_seen": sorted(glaucofed.patients_seen(core_model, "inputs/hospitals/north", machine=machine)),
        "predictions": {
            str(model): {
                Path(row.file).name: [row.probability, row.decision]
                for row in glaucofed.predict(model, "inputs/images", machine=machine)
                if row.status == "ok"
            }
            for model in models
        },
    }


def remove_machine_paths():
    """Name each site's record directory after its data directory, and delete the caches, which are keyed by path."""
    for directory in SITE_DIRECTORIES.values():
        key = hashlib.sha256(os.fsencode(Path("inputs", directory).resolve())).hexdigest()[:16]
        for records in Path().glob(f"state*/hospitals/{key}"):
            records.rename(records.with_name(Path(directory).name))
    for directory in ["inputs", "cache", *Path().glob("state*/crops")]:
        shutil.rmtree(directory)
    for path in Path().rglob("*.json"):
        path.write_text(path.read_text().replace(f"{Path.cwd()}/", ""))
    for path in filter(Path.is_file, Path().rglob("*")):
        for prefix in (Path.cwd(), sys.prefix, Path(glaucofed.__file__).parent):
            assert os.fsencode(prefix) not in path.read_bytes(), path


def write_release():
    with tarfile.open(ARCHIVE_DIRECTORY / "inputs.tar.xz") as archive:
        archive.extractall("inputs", filter="tar")
    machine = glaucofed.Machine(cache=Path("cache"), state=Path("state"), weights=Path("inputs/weights.safetensors"))
    expected = {"epsilon_spent": write_deployment()} if hasattr(glaucofed, "finetune") else {}
    write_simulations(machine)
    Path("expected.json").write_text(json.dumps(expected | collect_expected_values(machine), indent=1))
    remove_machine_paths()


def main(name):
    with chdir(tempfile.mkdtemp()):
        write_inputs() if name == "inputs" else write_release()
        with tarfile.open(ARCHIVE_DIRECTORY / f"{name}.tar.xz", "w:xz", preset=9) as archive:
            for path in sorted(Path().iterdir()):
                archive.add(path, filter=lambda member: member.replace(uid=0, gid=0, uname="", gname="", deep=False))


if __name__ == "__main__":
    main(sys.argv[1])
