site_name: jfqi
site_dir: build/site
strict: true
exclude_docs: "*.py"
markdown_extensions:
  - pymdownx.superfences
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
