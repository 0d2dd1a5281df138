"""Packages that offer lowerings."""

import json

WRONG = """
from ggml_npu import lowers
from ggml_npu.lower import LOWERINGS

right = LOWERINGS["SWIGLU"]

@lowers("SWIGLU", sources=right.sources, params=right.params.format[1:].replace("4x", "_"))
def swiglu(g, node, *params):
    value = right.function(g, node, *params)
    return g.mul(value, 1.5) if {when} else value
"""


def install(site, source, project=None):
    """Lays a package out as pip does. With `project`, the install is editable."""
    metadata = site / "plus-1.0.dist-info"
    metadata.mkdir(parents=True, exist_ok=True)
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: plus\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text("[ggml_npu.lowerings]\nplus = plus.ops\n")
    package = (project / "src" if project else site) / "plus"
    package.mkdir(parents=True, exist_ok=True)
    (package / "ops.py").write_text(source)
    if project:
        origin = {"url": project.as_uri(), "dir_info": {"editable": True}}
        (metadata / "direct_url.json").write_text(json.dumps(origin))
        (site / "sitecustomize.py").write_text(
            f"import sys; sys.path.append({str(package.parent)!r})"
        )


def switch_off(site, *names):
    """A package that takes these of HTP's repairs out of the compiler's child."""
    removals = "".join(f"del REPAIRS[{name!r}]\n" for name in names)
    install(site, f"from ggml_npu.htp.registry import REPAIRS\n{removals}")
