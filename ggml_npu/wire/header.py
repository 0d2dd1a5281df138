"""Prints native/base/wire.h."""

import json
import textwrap
from collections.abc import Iterator

from ggml_npu.wire import schema
from ggml_npu.wire.records import Record


def _comment(text: str | None) -> list[str]:
    return [f"// {line}" for line in textwrap.wrap(" ".join((text or "").split()), 100)]


def _lines() -> Iterator[str]:
    yield "// Written by `python -m ggml_npu.wire.header` from ggml_npu/wire/schema.py. Edit that."
    yield "#pragma once\n\n#include <stdint.h>\n"
    for name, value in schema.CONSTANTS.items():
        text = json.dumps(value) if isinstance(value, str) else f"({value})"
        yield f"#define {name} {text}"
    yield "#define WIRE_COUNTERS(X) " + " ".join(f"X({name})" for name in schema.COUNTERS)
    for prefix, enum in schema.ENUMS.items():
        yield from ("", *_comment(enum.__doc__), "enum {")
        yield from (f"    {prefix}_{member.name} = {member.value}," for member in enum)
        yield "};"
    for name, record in Record.ALL.items():
        yield from ("", *_comment(record.doc), "typedef struct {")
        for line in record.lines:
            code, mark, remark = line.partition(" //")
            yield f"    {code};{mark}{remark}"
        yield f'}} {name};\n_Static_assert(sizeof({name}) == {record.size}, "it has no padding");'


def header() -> str:
    return "\n".join(_lines())


if __name__ == "__main__":
    print(header())
