site_name: lightning-tap
site_description: Record activations, gradients and weights from PyTorch training to Zarr.
site_dir: build/site
use_directory_urls: false
watch: [lightning_tap]
hooks: [.ci/site_hooks.py]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # system fonts, so that the site needs no network
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]

extra_css: [site.css]

markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [.ci/site_hooks.py]
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 3
            line_length: 90
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - Concepts: concepts.md
  - Tasks:
      - recording.md
      - huggingface.md
      - record-less.md
      - rerun.md
      - reading.md
      - viewer.md
      - nans-and-spikes.md
      - compare.md
      - replay.md
      - many-gpus.md
  - Reference:
      - settings.md
      - api.md
      - cli.md
      - troubleshooting.md
      - values.md
      - guarantees.md
      - performance.md
  - Appendix:
      - File format: format.md
      - contributing.md
