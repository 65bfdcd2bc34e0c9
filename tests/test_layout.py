"""What a newcomer to the code relies on."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "service/trustlora"


def test_every_module_and_public_class_has_a_docstring():
    lacking = []
    for path in PACKAGE.rglob("*.py"):
        tree = ast.parse(path.read_bytes())
        classes = [node for node in tree.body if isinstance(node, ast.ClassDef)]
        for node in (tree, *(own for own in classes if not own.name.startswith("_"))):
            if not ast.get_docstring(node):
                lacking.append(f"{path.relative_to(PACKAGE)} {getattr(node, 'name', '')}")
    assert not lacking


def test_the_architecture_page_names_files_that_exist_and_every_package():
    text = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
    files = set(re.findall(r"`((?:\w+/)+\w+\.py)`", text))
    assert len(files) > 10
    missing = {file for file in files if not any((top / file).exists() for top in (PACKAGE, ROOT))}
    assert missing == {"decision/scores/energy.py"}  # The example of a new one.
    assert all(f"`{init.parent.name}/`" in text for init in PACKAGE.glob("*/__init__.py"))
