from tests.support.programs import TRAIN
from tests.support.projects import ampmigrate, write_files

PREDICT = "from apex import amp\nfrom train import model\namp.initialize(model)(images)\n"


def test_only_a_setup_without_an_optimizer_is_sent_to_doctor(tmp_path):
    for name, text in (("a/train.py", TRAIN), ("b/predict.py", PREDICT)):
        write_files(tmp_path, {name: text})
        folder = (tmp_path / name).parent
        report = ampmigrate("rewrite", "--check", "--strategy=shim", "--format=markdown", folder)
        assert ("ampmigrate doctor" in report.stdout) == (text is PREDICT)
