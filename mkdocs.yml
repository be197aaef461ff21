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
  - Recipes:
      - recipes/keep-everything.md
      - recipes/find-a-nan.md
      - recipes/compare-two-runs.md
      - recipes/lora.md
      - recipes/cache-activations.md
      - recipes/many-gpus.md
  - Guides:
      - Recording: recording.md
      - Hugging Face: huggingface.md
      - Reading: reading.md
      - The viewer: viewer.md
      - The report: report.md
      - Debugging: debugging.md
      - Rerun and probes: rerun.md
      - Curves and loss spikes: curves.md
      - Comparing runs: compare.md
      - Training on a recording: replay.md
      - Distributed training and S3: scale.md
      - Copying and pruning: housekeeping.md
      - Performance: performance.md
  - Reference:
      - Settings: settings.md
      - Python API: api.md
      - Command line: cli.md
      - Troubleshooting: troubleshooting.md
      - What is stored: values.md
      - Guarantees: guarantees.md
      - File format: format.md
      - Contributing: contributing.md
