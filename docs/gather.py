"""Gathers the site's pages, and writes a reference with an entry for each public name."""

import ast
import shutil
from pathlib import Path

ROOT = Path(__file__).parent.parent
PAGES = ROOT / "build" / "pages"
WITH_INHERITED = ("GP", "GradientDescent", "GradientFlow", "StoredMatrix")


SECTIONS = {  # by where a name is defined; the first that fits
    "Activations": ("layers.activations",),
    "Layers and networks": ("layers", "architectures", "inputs", "limit"),
    "Kernels": ("kernels",),
    "Solvers and stored matrices": ("gp.solvers", "scale"),
    "Gaussian processes": ("gp",),
    "Finite networks": ("finite",),
    "Training at infinite width": ("dynamics",),
    "Baselines": ("baselines",),
    "Data, plots and other tools": ("",),
}


def reference() -> dict[str, str]:
    """A page for each section, with an entry for each name that the package exports."""
    module = ast.parse((ROOT / "nnkernels" / "__init__.py").read_bytes())
    imports = (node for node in module.body if isinstance(node, ast.ImportFrom))
    found = {own.name: node.module for node in imports for own in node.names}
    del found["nt"]  # its names are neural-tangents', and have a page in the manual
    pages = {title: f"# {title}\n\nEach name is in `nk`.\n" for title in SECTIONS}
    for name in sorted(found, key=str.lower):
        path = ".".join(filter(None, [found[name], name]))
        title = next(title for title, starts in SECTIONS.items() if path.startswith(starts))
        pages[title] += f"\n::: nnkernels.{path}\n"
        if name in WITH_INHERITED:
            pages[title] += "    options: {inherited_members: true}\n"
    return pages


if __name__ == "__main__":
    shutil.rmtree(PAGES, ignore_errors=True)
    for folder in ("docs", "results"):
        shutil.copytree(ROOT / folder, PAGES / folder, ignore=shutil.ignore_patterns("*.py"))
    for page in ("README.md", "CHANGELOG.md"):
        shutil.copy(ROOT / page, PAGES)
    (PAGES / "reference").mkdir()
    for title, text in reference().items():
        (PAGES / "reference" / f"{title.split()[0].strip(',').lower()}.md").write_text(text)
