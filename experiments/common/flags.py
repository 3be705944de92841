"""A study's command line: the flags of every run, and one for each setting of the chosen preset."""

import argparse
import dataclasses
import importlib.util
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import optax
import tyro

import calib_jax as cj
from experiments import catalogue

STAGES = ("train", "logits", "analyse")
_OPTIMIZER = cj.training.Recipe.__annotations__["optimizer"]
_AUGMENT = cj.training.Recipe.__annotations__["augment"]


def build_parser(description: str) -> argparse.ArgumentParser:
    epilog = "Each setting has a flag too, such as --num-bins. --preset NAME --help lists them."
    parser = argparse.ArgumentParser(description=description, epilog=epilog, add_help=False)
    parser.add_argument("-h", "--help", action="store_true", help="show this, and the settings of any --preset")
    parser.add_argument("--preset", help="such as paper, cpu or smoke; required")
    parser.add_argument("--data", type=Path, help="the folder of data sets; required")
    parser.add_argument("--out", type=_local, help="for checkpoints, logits and results; resumes; required")
    parser.add_argument("--seed", "--seeds", dest="seeds", type=int, nargs="+", default=[], metavar="SEED")
    parser.add_argument("--stage", choices=STAGES, help="stop after this stage, computing only what it lacks")
    parser.add_argument("--only", type=int, nargs="+", metavar="TASK", help="run these tasks alone, counted from 0")
    parser.add_argument("--extend", type=Path, nargs="+", default=[], metavar="FILE", help="Python files of your own")
    hosts = parser.add_argument_group("several hosts, with --out on a shared file system")
    hosts.add_argument("--distributed", action="store_true", help="let JAX detect a Slurm, MPI or TPU cluster")
    hosts.add_argument("--coordinator", metavar="HOST:PORT", help="the address of process 0")
    hosts.add_argument("--num-processes", type=int)
    hosts.add_argument("--process-id", type=int)
    return parser


def _local(text: str) -> Path:
    if "://" in text:
        raise argparse.ArgumentTypeError(f"{text} is not a local folder. Mount the bucket, and give that path.")
    return Path(text)


def preset_from(
    parser: argparse.ArgumentParser, flags: argparse.Namespace, overrides: Sequence[str], presets: Mapping[str, Any]
) -> Any:
    """The chosen preset with its overrides. Exits on a mistake, or after the help."""
    for path in flags.extend:
        if not path.is_file() or path.suffix != ".py":
            parser.error(f"--extend takes Python files, and {path} is none")
        _run_file(path)
    if flags.help:
        parser.print_help()
        if flags.preset in presets:
            _overridden(presets[flags.preset], ["--help"])
        parser.exit()
    if flags.preset not in presets:
        parser.error(f"--preset must be one of {', '.join(presets)}")
    if flags.data is None or flags.out is None:
        parser.error("--data and --out are required")
    if len(set(flags.seeds)) < len(flags.seeds) or min(flags.seeds, default=0) < 0:
        parser.error("--seeds must differ from each other, and be 0 or more")
    try:
        preset = _overridden(presets[flags.preset], overrides)
    except ValueError as error:
        parser.error(str(error))
    if flags.only is None:
        return preset
    if not set(flags.only) <= set(range(len(preset.tasks))):
        parser.error(f"--only takes tasks from 0 to {len(preset.tasks) - 1}")
    return dataclasses.replace(preset, tasks=tuple(preset.tasks[index] for index in dict.fromkeys(flags.only)))


def _run_file(path: Path) -> None:
    """As Python runs a script, so that it can import the files beside it."""
    sys.path.append(str(path.resolve().parent))
    catalogue.extensions.append(path)
    spec: Any = importlib.util.spec_from_file_location(f"extension_{path.stem}", path)
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)  # dataclasses look their module up
    spec.loader.exec_module(module)


def _overridden(preset: Any, overrides: Sequence[str]) -> Any:
    if not overrides:
        return preset
    registry = tyro.constructors.ConstructorRegistry()
    registry.primitive_rule(_spelling)
    registry.struct_rule(_policy)
    return tyro.cli(
        type(preset), default=preset, args=overrides, config=(tyro.conf.AvoidSubcommands,), registry=registry, prog=""
    )


def _spelling(info: tyro.constructors.PrimitiveTypeInfo) -> tyro.constructors.PrimitiveConstructorSpec | None:
    """For the settings that tyro would fix at their default."""
    if info.type == _OPTIMIZER:
        return tyro.constructors.PrimitiveConstructorSpec(
            1, "OPTAX_NAME", lambda words: _optimizer(words[0]), lambda _: True, lambda value: [str(value)]
        )
    if info.type == dict[float, int]:
        return tyro.constructors.PrimitiveConstructorSpec(
            "*",
            "[ALPHA MEMBERS ...]",
            lambda words: dict(zip(map(float, words[::2]), map(int, words[1::2]), strict=True)),
            lambda value: isinstance(value, dict),
            lambda value: [str(number) for pair in value.items() for number in pair],
        )
    return None


def _policy(info: tyro.constructors.StructTypeInfo) -> tyro.constructors.StructConstructorSpec | None:
    """A recipe takes any function as its `augment`. Where that is one of our policies, its settings get flags."""
    policy: Any = info.default
    if info.type != _AUGMENT or not dataclasses.is_dataclass(type(policy)):
        return None
    fields = tuple(
        tyro.constructors.StructFieldSpec(field.name, field.type, getattr(policy, field.name))  # type: ignore[arg-type]
        for field in dataclasses.fields(policy)
    )
    return tyro.constructors.StructConstructorSpec(type(policy), fields)


def _optimizer(name: str) -> Any:
    return name if name in ("sgd", "adamw", "quick") else getattr(optax, name, name)
