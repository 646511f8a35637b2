# ./run docs builds the manual into site/.
site_name: mlpot
strict: true
# So that the site can be opened from its folder, with no server.
use_directory_urls: false

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]

markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true}
  # Equations become MathML, which browsers show with no script.
  - l2m4m:LaTeX2MathMLExtension

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_options: {returns_multiple_items: false, warn_missing_types: false}
            docstring_section_style: list
            heading_level: 3
            members: false
            merge_init_into_class: true
            separate_signature: true
            show_attribute_values: false
            show_bases: false
            show_labels: false
            show_root_heading: true
            show_source: false

nav:
  - index.md
  - tutorial.md
  - structure-to-lammps.md
  - Guides:
      - wrapping.md
      - data.md
      - large-data.md
      - training.md
      - learning.md
      - validation.md
      - fitting.md
      - simulation.md
      - calculator.md
      - relaxation.md
      - clusters.md
      - uncertainty.md
      - derivatives.md
      - terms.md
      - ml-mm.md
      - dgl.md
      - lammps.md
      - other-engines.md
  - Going further:
      - extending.md
      - theory.md
      - architecture.md
  - Reference:
      - reference.md
      - model-format.md
      - benchmarks.md
