# `make site` gathers the pages in build/pages, and writes the site to build/site.
site_name: nnkernels
docs_dir: build/pages
site_dir: build/site
use_directory_urls: false  # so that it opens from the disk

theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]

markdown_extensions: [tables, pymdownx.superfences]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: google
            docstring_options: {warn_unknown_params: false, warnings: false}
            extensions: [docs/doctests.py]
            merge_init_into_class: true
            show_root_heading: true
            show_root_full_path: false
            show_source: false

nav:
  - README.md
  - Start: [docs/tutorial.md, docs/own-data.md, docs/neural-tangents.md]
  - Networks:
      [docs/networks.md, docs/layers.md, docs/flax.md, docs/finite-width.md, docs/training.md]
  - Inference:
      - docs/gaussian-processes.md
      - docs/fitting.md
      - docs/solvers.md
      - docs/scale.md
      - docs/methods.md
      - docs/baselines.md
  - Results: [results/README.md, docs/experiments.md, docs/performance.md]
  - Inside: [docs/mathematics.md, docs/limits.md, docs/architecture.md, docs/extending.md]
  - Reference:
      - reference/layers.md
      - reference/activations.md
      - reference/kernels.md
      - reference/gaussian.md
      - reference/solvers.md
      - reference/finite.md
      - reference/training.md
      - reference/baselines.md
      - reference/data.md
  - CHANGELOG.md
