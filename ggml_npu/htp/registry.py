"""Each way around a defect of HTP, by name. All apply in every release."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import Any, Literal, ParamSpec, TypeVar

from ggml_npu.ir.graph import Graph, Op, Value
from ggml_npu.passes.rewrite import Rewriter, Rule, rewrite
from ggml_npu.qnn.builder import Builder
from ggml_npu.qnn.choices import Choice

Stage = Literal["values", "layout", "copies"]
_P = ParamSpec("_P")
_T = TypeVar("_T")


@dataclass(frozen=True)
class Repair:
    releases: tuple[str, ...]  # of QAIRT, in which the defect was seen
    stage: Stage | None = None
    rule: Rule | None = None


REPAIRS: dict[str, Repair] = {}  # removing a name switches that repair off


def repairs(
    *types: str, releases: tuple[str, ...], stage: Stage = "layout", quantized: bool = False
) -> Callable[[Rule], Rule]:
    """Registers a rule for ops of these types, or of any. It sees quantised ones only if asked."""

    def register(function: Rule) -> Rule:
        def rule(g: Rewriter, op: Op) -> Value | list[Op] | None:
            if types and op.type not in types:
                return None
            is_plain = not any(value.quantization for value in (*op.inputs, *op.outputs))
            return function(g, op) if is_plain or quantized else None

        REPAIRS[function.__name__] = Repair(releases, stage, rule)
        return function

    return register


def avoids(
    choice: Choice[..., Any] | None = None, *, releases: tuple[str, ...]
) -> Callable[[Callable[_P, _T]], Callable[_P, _T | None]]:
    """Registers a helper for a choice that no op shows. It gives None when it is off.

    With `choice`, its answer overrules that one of the lowerings.
    """

    def register(function: Callable[_P, _T]) -> Callable[_P, _T | None]:
        @wraps(function)
        def helper(*arguments: _P.args, **keywords: _P.kwargs) -> _T | None:
            return function(*arguments, **keywords) if function.__name__ in REPAIRS else None

        REPAIRS[function.__name__] = Repair(releases)
        if choice:
            choice.overrule = helper
        return helper

    return register


def repair(g: Builder, graph: Graph, stage: Stage) -> Graph:
    rules = [each.rule for each in REPAIRS.values() if each.rule and each.stage == stage]
    return rewrite(g, graph, rules) if g.target.is_htp else graph
