site_name: ratioflax
use_directory_urls: false
exclude_docs: "*.py\n__pycache__"
theme:
  name: readthedocs
  highlightjs: false
extra_css: [style.css]
validation:
  anchors: warn
  omitted_files: warn
nav:
  - index.md
  - Choose a loss: [choosing.md, samples.md, catalogue.md, transforms.md, units.md]
  - Train a model: [training.md, predictions.md, metrics.md, moving.md, objectives.md]
  - Use a config: [configs.md, commands.md, settings.md]
  - Scale out, resume and serve: [devices.md, checkpoints.md, serving.md]
  - Fit a table: [tables.md, table-files.md]
  - Reference: [api.md, performance.md, architecture.md]
markdown_extensions:
  - pymdownx.superfences
  - pymdownx.highlight: {noclasses: true}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [., registry]
          options:
            preload_modules: [ratioflax_registry]
            show_root_heading: true
            show_source: false
            filters: ["!^_[^_]", "!^tree_", "!^__getstate__$"]
            heading_level: 3
            members_order: source
            docstring_section_style: list
            docstring_options: {warn_missing_types: false}
