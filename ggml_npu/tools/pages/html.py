"""Fills the template. Everything is escaped but the plots, whose library escapes their text."""

from collections.abc import Sequence
from importlib.resources import files

import jinja2

from ggml_npu.tools.pages.document import Document
from ggml_npu.tools.pages.plots import Plot


def render(document: Document, plots: Sequence[Plot]) -> str:
    source = files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    return environment.from_string(source).render(document=document, plots=plots)
