"""Shows the examples in docstrings as code on the site. Markdown would take their prompts for quotations."""

import re

import griffe


class FenceDoctests(griffe.Extension):
    def on_instance(self, *, obj, **_):
        if obj.docstring is not None:
            obj.docstring.value = re.sub(r"(?m)^>>> .*(\n.+)*", r"```pycon\n\g<0>\n```", obj.docstring.value)
