from pathlib import Path

import pytest

import ampmigrate
from tests.support.programs import IN_TWO_FILES, TRAIN
from tests.support.projects import snapshot, write_files
from tests.support.running import run_program


def test_a_rewritten_string_trains_in_fp16(tmp_path):
    migration = ampmigrate.rewrite_source(TRAIN, filename="fit.py", device="cpu")
    assert migration.is_complete
    assert [(s.path, s.line, s.outcome) for s in migration.setups] == [
        (Path("fit.py"), 6, "native")
    ]
    probe = "model.register_forward_hook(lambda *io: print(io[2].dtype))\nfor batch"
    write_files(tmp_path, {"train.py": migration.source.replace("for batch", probe)})
    assert run_program(tmp_path).split() == ["torch.float16"] * 3


@pytest.mark.parametrize("source", ["", "x = 1", "\ufeffx = 1\r\n", "import apex\n(", "'\udc80'"])
def test_a_string_that_cannot_or_need_not_change_comes_back(source):
    migration = ampmigrate.rewrite_source(source)
    assert migration.source == source
    assert migration.is_complete == ("apex" not in source)


def test_a_byte_order_mark_stays():
    assert ampmigrate.rewrite_source(f"\ufeff{TRAIN}").source.startswith(
        "\ufeffimport torch\n\nmodel"
    )


def test_a_tree_is_written_only_when_asked(tmp_path):
    before = snapshot(write_files(tmp_path, IN_TWO_FILES))
    migration = ampmigrate.rewrite_tree(tmp_path, ignore=["AMP2"])
    assert [finding.code for finding in migration.findings] == ["AMP001"]
    assert snapshot(tmp_path) == before
    migration.write()
    assert {tmp_path / name: data for name, data in snapshot(tmp_path).items()} == migration.changes
    with pytest.raises(ampmigrate.WriteError, match="changed"):
        migration.write()


def test_wrong_arguments(tmp_path):
    with pytest.raises(ampmigrate.ConfigurationError, match="Did you mean 'cuda'"):
        ampmigrate.rewrite_source(TRAIN, device="cuda:0")
    with pytest.raises(ampmigrate.ConfigurationError, match="list of strings"):
        ampmigrate.rewrite_tree(tmp_path, exclude="old")
    with pytest.raises(FileNotFoundError):
        ampmigrate.rewrite_tree(tmp_path / "missing")


def test_every_public_name_is_defined_in_the_package():
    assert all(getattr(ampmigrate, name).__name__ == name for name in ampmigrate.__all__)
