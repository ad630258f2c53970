site_name: jfqi
site_dir: build/site
strict: true
exclude_docs: "*.py"
markdown_extensions:
  - pymdownx.superfences
  - pycon
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_source: false
            show_root_heading: true
            show_if_no_docstring: false
            docstring_options:
              warn_missing_types: false
