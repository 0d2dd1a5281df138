"""The tests' own way of starting compilers, which would otherwise stop working in silence."""

from pathlib import Path

import pytest
from support import graphs
from support.process import children


@pytest.mark.parametrize(("settings", "is_forked"), [({}, True), ({"LC_ALL": "POSIX"}, False)])
def test_a_compiler_is_forked_unless_it_would_start_differently(start, settings, is_forked):
    host = start(**settings)
    assert graphs.compiles(host) == 1
    (child,) = children(host.process.pid)
    assert ("numpy" not in Path(f"/proc/{child}/maps").read_text()) == is_forked
