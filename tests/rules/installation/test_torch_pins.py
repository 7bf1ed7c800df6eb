"""The rewritten code needs torch 2.4, so a requirement of an older one never passes in silence."""

import pytest
from packaging.specifiers import SpecifierSet

from tests.support.migrating import migrated

TRAIN = """\
import torch
from apex import amp

model = torch.nn.Linear(2, 2)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
model, optimizer = amp.initialize(model, optimizer, opt_level="O1")
with amp.scale_loss(model(torch.ones(2)).sum(), optimizer) as scaled:
    scaled.backward()
optimizer.step()
"""
SPECIFIERS = """
==1.6.0 ==1.9.0+cu111 ==1.* ==2.* ==2.3.* ==2.4.0 ==2.10.1 <2 <3 <2.4 <2.4.0 <2.4.1 <=2.3.1 <=2.4
~=1.6 ~=2.1 ~=2.1.0 ~=2.4.0 >=1.4 >1.0,<1.7 >=1.4,<3 !=1.5.0 ===1.6.0
"""


@pytest.mark.parametrize("specifier", SPECIFIERS.split())
def test_a_pin_is_raised_if_pip_could_not_install_a_new_torch(specifier):
    releases = ["2.4.0", "2.4.1", "2.10.1", "3.0.0"]
    is_too_old = not any(SpecifierSet(specifier).filter(releases))
    listed = f"numpy==1.18\r\ntorch{specifier}  # GPU\r\ntorch-scatter==1.0\r\n"
    files = {"train.py": TRAIN, "requirements.txt": listed}

    plain, upgraded = migrated(files), migrated(files, upgrade=True)

    assert plain.texts["requirements.txt"] == listed
    assert (("AMP322", "note") in plain.findings) == is_too_old
    raised = listed.replace(f"torch{specifier}", "torch>=2.4") if is_too_old else listed
    assert upgraded.texts["requirements.txt"] == raised


def test_the_packages_that_bring_their_own_torch_follow():
    listed = "setup(install_requires=[\n    'torch == 1.6',\n    'torchvision==0.7.0',\n])\n"
    result = migrated({"train.py": TRAIN, "setup.py": listed}, upgrade=True)
    assert "'torch>=2.4',\n    'torchvision>=0.19'," in result.texts["setup.py"]


def test_a_conda_environment_only_gets_the_note():
    listed = "dependencies:\n  - python=3.6\n  - pytorch::pytorch=1.4.0=py3.6_cuda10.1\n"
    result = migrated({"train.py": TRAIN, "environment.yml": listed}, upgrade=True)
    assert result.texts["environment.yml"] == listed
    assert ("AMP322", "note") in result.findings


def test_the_list_of_another_program_is_left_alone():
    files = {"new/train.py": TRAIN, "old/run.py": "print(1)\n", "old/requirements.txt": "torch<2\n"}
    result = migrated(files, upgrade=True)
    assert result.texts["old/requirements.txt"] == "torch<2\n"
    assert "AMP322" not in dict(result.findings)


@pytest.mark.parametrize(
    ("name", "text", "is_old"),
    [
        ("Dockerfile", "FROM pytorch/pytorch:1.6.0-cuda10.1-cudnn7-devel\n", True),
        ("Dockerfile", "FROM pytorch/pytorch:2.4.0-cuda12.1-cudnn9-devel\n", False),
        ("docker/gpu.dockerfile", "ARG BASE=nvcr.io/nvidia/pytorch:19.04-py3\n", True),
        ("docker/gpu.dockerfile", "FROM nvcr.io/nvidia/pytorch:24.10-py3\n", False),
        ("Dockerfile", "RUN pip install numpy \\\n    torch==1.4.0\n", True),
        ("Dockerfile", "# RUN pip install torch==1.4.0\nRUN pip install x-pytorch==1.0\n", False),
        ("prepare.sh", "conda install -y pytorch=1.4 -c pytorch\n", True),
        ("net.yaml", "name: net\ndependencies:\n  - pytorch=1.5.1\n", True),
        ("net.yaml", "tested:\n  - pytorch=1.5.1\n", False),
    ],
)
def test_images_scripts_and_environments_of_any_name_get_the_note(name, text, is_old):
    result = migrated({"train.py": TRAIN, name: text}, upgrade=True)
    assert result.texts[name] == text
    assert (("AMP322", "note") in result.findings) == is_old
