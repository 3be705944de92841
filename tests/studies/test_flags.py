import ast

import optax
import pytest

from experiments import catalogue
from experiments.common import flags
from experiments.ensembles import presets as ensembles
from experiments.shift import presets as shift
from support import ROOT


def preset_from(study, line):
    parser, words = flags.build_parser(""), f"--preset cpu --data d --out o {line}".split()
    return flags.preset_from(parser, *parser.parse_known_args(words), study.PRESETS)


@pytest.mark.parametrize("study", [ensembles, shift])
@pytest.mark.parametrize("name", ["paper", "cpu", "smoke"])
def test_an_override_leaves_the_other_settings_as_they_were(study, name):
    preset = study.PRESETS[name]
    assert repr(preset_from(study, f"--preset {name} --num-bins {preset.num_bins}")) == repr(preset)


def test_nested_settings_are_overridden():
    recipe = "--tasks.1.network.recipe"
    line = f"{recipe}.optimizer lion {recipe}.learning-rate 1e-3 {recipe}.weight-decay 0 {recipe}.augment.pad 2"
    line += " --tasks.1.other-mixups 0.5 3 --only 1"
    (task,) = preset_from(ensembles, line).tasks
    assert (task.split.dataset, task.other_mixups) == ("cifar100", {0.5: 3})
    assert task.network.recipe.optimizer is optax.lion and task.network.recipe.augment.pad == 2


@pytest.mark.parametrize(
    ("study", "line", "message"),
    [
        (ensembles, "--tasks.0.network.recipe.mixup 0.3", "other_mixups"),
        (ensembles, "--tasks.0.network.architecture resnet19", "resnet19"),
        (ensembles, "--drawz 3", "--drawz"),
        (ensembles, "--pools mean mine", "no pool 'mine'"),
        (shift, "--calibrators mine", "mine"),
        (shift, "--metrics mine", "no metric 'mine'"),
        (shift, "--tasks.0.data.severities 6", "Choose"),
        (shift, "--seeds 1 1", "must differ"),
        (shift, "--only 7", "from 0 to"),
        (shift, "--out gs://bucket/run", "not a local folder"),
        (shift, "--extend absent.py", "absent.py"),
    ],
)
def test_a_mistake_stops_before_any_work(study, line, message, capsys):
    with pytest.raises(SystemExit) as stopped:
        preset_from(study, line)
    assert stopped.value.code == 2 and message in capsys.readouterr().err


def test_a_name_cannot_be_taken_twice():
    for table, name in ((catalogue.calibrators, "temperature"), (catalogue.networks, "resnet18")):
        with pytest.raises(ValueError, match="exists already"):
            table.add(name, print)


def test_the_studies_import_public_names_only():
    for path in (ROOT / "experiments").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())) if "benchmarks" not in path.parts else ():
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = [f"{getattr(node, 'module', '')}.{alias.name}" for alias in node.names]
                assert not [name for name in names if "calib_jax" in name and "._" in name], path
