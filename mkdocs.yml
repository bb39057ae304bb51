site_name: jaxact
site_description: Fast and accurate neural-network operators for JAX
site_dir: build/site

nav:
  - Home: index.md
  - Guide:
      - install.md
      - accelerate.md
      - convolutions.md
      - products.md
      - sparse.md
      - conventions.md
      - lowerings.md
      - transformations.md
      - attention.md
      - softmax.md
      - porting.md
  - Measurements:
      - programs.md
      - speed.md
      - accuracy.md
      - gpu.md
      - large.md
  - Reference:
      - reference/index.md
      - reference/models.md
      - reference/activations.md
      - reference/softmax.md
      - reference/linear.md
      - reference/pooling.md
      - reference/normalization.md
      - reference/shapes.md
      - reference/mx.md
  - Contributing:
      - architecture.md
      - contributing.md
      - workarounds.md
      - glossary.md

theme:
  name: readthedocs
  highlightjs: false  # It would come from the network.
extra_css: [style.css]

markdown_extensions:
  - pymdownx.highlight: { noclasses: true }
  - pymdownx.superfences
  - toc: { permalink: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_options: { returns_multiple_items: false, returns_named_value: false }
            docstring_section_style: list
            separate_signature: true
            show_root_full_path: false
            show_root_heading: true
            show_source: false

validation:
  anchors: warn
  omitted_files: warn
  unrecognized_links: warn
