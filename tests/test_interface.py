import ast

import make_api

from support import ROOT, succeeds

# A module may import from its own package and from the lines above its own.
LAYERS = [
    {"_atomic", "_checks", "_mesh"},
    {"_batching", "_delimited", "_figures", "_groups", "_npz", "_numerics", "_scores", "parallel"},
    {"_guard", "_resample", "_solvers"},
    {"_fitted"},
    {"metrics", "augment"},
    {"calibrators", "corruptions"},
    {"ensembles", "tta", "referral", "uncertainty", "_storage"},
    {"selection", "_model"},
    {"models", "data", "training", "predictions"},
    {"plots"},
    {"report", "_demo", "__init__"},
    {"cli"},
    {"__main__"},
]


def test_public_names_and_signatures_are_pinned():
    """Released lines must keep working: add lines or optional keywords, and never remove or rename."""
    current = [name + make_api.signature(value) for name, value in make_api.public_names()]
    assert current == (ROOT / "tests" / "public_api.txt").read_text().splitlines()


def test_imports_point_one_way():
    level = {name: number for number, names in enumerate(LAYERS) for name in names}
    for path in (ROOT / "calib_jax").rglob("*.py"):
        owner = path.relative_to(ROOT / "calib_jax").parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("calib_jax") and owner != "__init__":
                for imported in node.module.split(".")[1:2] or [alias.name for alias in node.names]:
                    assert imported == owner or level[imported] < level[owner], f"{path} imports {imported}"


def test_import_is_light_and_touches_no_device():
    script = (
        "import sys, calib_jax; from jax._src import xla_bridge; "
        "heavy = {'flax', 'tensorflow_datasets', 'matplotlib', 'sklearn', 'orbax', 'PIL', 'optax'}; "
        "print(sorted(heavy & set(sys.modules)), xla_bridge.backends_are_initialized())"
    )
    assert succeeds("-c", script).strip() == "[] False"
