"""The name of a program, job or unit holds no argument and no folder."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpumem_exporter.model.programs import (
    command_name,
    job_name,
    program_name,
    safe_saved_names,
    unit_name,
)

PROGRAMS = [
    (["/venv/bin/python3.12", "-u", "-X", "dev", "-Wignore", "jobs/train.py"], "train.py"),
    (["python", "-um", "vllm.entrypoints.api_server"], "vllm.entrypoints.api_server"),
    (["python", "-mtorch.distributed.run"], "torch.distributed.run"),
    (["python", "/venv/bin/torchrun"], "torchrun"),
    (["python", "/srv/secret/main.py"], "main.py"),
    (["python", "/srv/secret"], "python"),
    (["python", "-m", "ipykernel_launcher", "-f"], "Jupyter kernel"),
    (["python", "-uc"], "python -c"),
    (["python", "-"], "python"),
    (["julia", "/srv/secret/solve.jl"], "solve.jl"),
    (["/opt/tritonserver"], "tritonserver"),
    (["ray::MapWorker(detect)"], "ray::MapWorker(detect)"),
]
# A title, the program's name, and the `command` label.
TITLES = [
    ("db -psecret", "db", "db"),
    ("-psecret", "", ""),
    ("python train.py --key secret", "train.py", "python"),
    ("/home/a/secret-folder/train.py --key secret", "train.py", "train.py"),
    ("/usr/bin/python secret/train.py", "train.py", "python"),
    ("secret-folder-of-ours/train", "train", "train"),
    ("/home/secret folder/train", "", ""),
    ("train:/data/secret", "train", "train"),
    ("train[secret]", "train", "train"),
    ("postgres: secret", "postgres", "postgres"),
    ("amqp://me:secret@broker/queue", "", ""),
    ("me:secret-and-long@db", "", ""),
    ("TOKEN=a/secret serve", "", ""),
    ("gunicorn: worker [app:create('secret')]", "gunicorn: worker", "gunicorn: worke"),
    ("ray::fetch(secret)", "ray::fetch", "ray::fetch"),
    ("ray::RayTrainWorker.train", "ray::RayTrainWorker.train", "ray::RayTrainWo"),
    ("VLLM::Worker_TP0", "VLLM::Worker_TP0", "VLLM::Worker_TP"),
    ("sglang::scheduler::secret", "sglang::scheduler", "sglang::schedul"),
    ("nvidia-cuda-mps-server", "nvidia-cuda-mps-server", "nvidia-cuda-mps"),
]


@pytest.mark.parametrize(("words", "name"), PROGRAMS)
@given(arguments=st.lists(st.sampled_from(["secret", "--key=secret", "-m", "-c", "secret.py"])))
def test_a_programs_name_never_depends_on_its_arguments(words, name, arguments):
    assert program_name([*words, *arguments]) == name
    assert program_name([" ".join([*words, *arguments]), "", ""]) == name  # as a title


@pytest.mark.parametrize(("title", "program", "command"), TITLES)
def test_a_title_is_reduced_to_a_name(title, program, command):
    assert program_name([title]) == program
    assert command_name(title[:15], title) == command


def test_a_path_that_the_kernel_cut_gives_no_name_when_the_title_is_unknown():
    assert command_name("/home/a/secret-") == ""


def test_python_in_a_folder_with_a_space_is_still_named_after_its_script():
    assert program_name(["/home/my env/bin/python", "my code/train.py"]) == "train.py"


@pytest.mark.parametrize(
    ("scheduler", "name", "shown"),
    [
        ("lsf", "python secret/train.py --key secret", "train.py"),
        ("lsf", "sweep[3]", "sweep[3]"),
        ("slurm", "/home/secret/train.sh", "train.sh"),
        ("slurm", "resnet 50/baseline", "resnet 50/baseline"),
    ],
)
def test_a_job_that_is_named_after_its_command_shows_only_the_program(scheduler, name, shown):
    assert job_name(scheduler, name) == shown


@pytest.mark.parametrize(
    ("unit", "shown"),
    [
        ("train@-home-secret\\x2dfolder.v2.service", "train@.service"),
        ("user@1000.service", "user@1000.service"),
        ("ollama.service", "ollama.service"),
    ],
)
def test_a_units_argument_is_left_out(unit, shown):
    assert unit_name(unit) == shown


@pytest.mark.parametrize(
    ("saved", "kernel_name", "kept"),
    [
        ("python", "ray::train", "python"),  # it has set a title since, and keeps its series
        ("db -psecret", "db", ""),
        ("secret-folder-o", "secret-folder-o", ""),
    ],
)
def test_a_saved_command_is_kept_only_if_it_is_safe(saved, kernel_name, kept):
    assert safe_saved_names(saved, "run.sh --key secret", kernel_name, "lsf") == (kept, "run.sh")
