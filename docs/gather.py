"""Gathers the site's pages, and writes a reference with an entry for each public name."""

import ast
import shutil
from pathlib import Path

ROOT = Path(__file__).parent.parent
PAGES = ROOT / "build" / "pages"


def public_paths() -> list[str]:
    """Where each name that the package exports is defined, in the names' order."""
    module = ast.parse((ROOT / "nnkernels" / "__init__.py").read_bytes())
    imports = (node for node in module.body if isinstance(node, ast.ImportFrom))
    found = {own.name: node.module for node in imports for own in node.names}
    names = sorted(found, key=str.lower)
    return [".".join(filter(None, ["nnkernels", found[name], name])) for name in names]


if __name__ == "__main__":
    shutil.rmtree(PAGES, ignore_errors=True)
    for folder in ("docs", "results"):
        shutil.copytree(ROOT / folder, PAGES / folder, ignore=shutil.ignore_patterns("*.py"))
    for page in ("README.md", "CHANGELOG.md"):
        shutil.copy(ROOT / page, PAGES)
    entries = "".join(f"\n::: {path}\n" for path in public_paths())
    (PAGES / "reference.md").write_text(f"# Reference\n\nEach name is in `nk`.\n{entries}")
