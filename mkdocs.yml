site_name: optax-rms
site_description: Rprop and RMSprop for JAX
use_directory_urls: false
theme:
  font: false
  features: [content.code.copy, navigation.footer, toc.integrate]
extra_css: [tables.css]
nav:
  - Home: index.md
  - Choosing a rule: choosing.md
  - The rules: rules.md
  - Recipes: recipes.md
  - Fitting: fitting.md
  - Porting: porting.md
  - Precision and memory: precision.md
  - Devices and checkpoints: devices.md
  - Performance: performance.md
  - API reference: api.md
validation:
  anchors: warn
  omitted_files: warn
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            separate_signature: true
            line_length: 72
            docstring_section_style: list
