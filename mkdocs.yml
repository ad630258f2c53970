site_name: jfqi
site_dir: build/site
strict: true
exclude_docs: "*.py"
nav:
  - Home: index.md
  - Guide:
      - finite-classes.md
      - classes.md
      - theory.md
      - guarantee.md
      - regressors.md
      - policies.md
      - features.md
      - estimates.md
      - trust.md
      - online-methods.md
  - Tutorials:
      - tutorials/researcher.md
      - tutorials/teacher.md
      - tutorials/practitioner.md
      - tutorials/algorithms.md
  - Reference:
      - formats.md
      - command-line.md
      - api.md
      - conventions.md
      - limits.md
      - methods.md
      - experiments.md
      - performance.md
      - architecture.md
      - changelog.md
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
markdown_extensions:
  - pymdownx.superfences
  # The star of Q* in a docstring must not start italics.
  - pymdownx.betterem: {smart_enable: all}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/fence_doctests.py]
            show_source: false
            show_root_heading: true
            show_if_no_docstring: false
            docstring_options:
              warn_missing_types: false
