site_name: calib_jax
site_description: Calibrated confidence for classifiers, in JAX.
strict: true
use_directory_urls: false  # so that links work without a server
extra_css: [style.css]
exclude_docs: |
  /*.py
  __pycache__
hooks: [docs/hooks.py]
watch: [calib_jax]
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]
  palette:
    primary: blue grey

markdown_extensions:
  - admonition
  - pymdownx.arithmatex: {generic: true}
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_section_style: list
            filters: public
            heading_level: 1
            separate_signature: true
            show_attribute_values: false
            show_bases: false
            show_root_heading: true
            show_source: false
            show_symbol_type_toc: true

nav:
  - Start:
      - Welcome: index.md
      - concepts.md
      - choosing.md
      - demo.md
  - Calibrating:
      - guides/calibrate.md
      - guides/own-loop.md
      - guides/few-labels.md
      - guides/pytorch.md
      - guides/text.md
      - guides/table.md
      - guides/language-model.md
      - labels.md
      - pipeline.md
      - command-line.md
  - Acting on it:
      - decisions.md
      - gate.md
      - evaluating.md
      - audits.md
      - guides/new-site.md
      - shipping.md
  - Methods and evidence:
      - methods.md
      - baselines.md
      - baselines-study.md
      - ensemble-study.md
      - shift-study.md
      - benchmarks.md
      - guides/own-calibrator.md
      - guides/studies.md
  - Look-up:
      - files.md
      - data.md
      - devices.md
      - architecture.md
      - CHANGELOG.md
  - API:
      - The main names: api/index.md
      - Conventions: conventions.md
      - The rest:
          - Top level: api/top-level.md
          - predictions: api/predictions.md
          - calibrators: api/calibrators.md
          - selection: api/selection.md
          - metrics: api/metrics.md
          - uncertainty: api/uncertainty.md
          - posterior: api/posterior.md
          - referral: api/referral.md
          - conformal: api/conformal.md
          - shift: api/shift.md
          - multilabel: api/multilabel.md
          - ensembles: api/ensembles.md
          - tta: api/tta.md
          - augment: api/augment.md
          - plots: api/plots.md
          - report: api/report.md
          - sklearn: api/sklearn.md
      - Extending the library:
          - Contracts: api/extending.md
          - storage: api/storage.md
      - For the studies:
          - data: api/data.md
          - models: api/models.md
          - training: api/training.md
          - corruptions: api/corruptions.md
          - parallel: api/parallel.md
