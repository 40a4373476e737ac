"""`halfstep inspect`."""

from typing import TYPE_CHECKING, Any

import click

from halfstep.cli import options
from halfstep.console import show, show_json, table
from halfstep.errors import shortened, some_of
from halfstep.ir import heads, maps, ops
from halfstep.ir.graph import Op, describe

if TYPE_CHECKING:
    from halfstep.precision.plan import Plan

Row = dict[str, Any]


@click.command("inspect")
@options.model
@options.precision
@options.switch(
    "--audit",
    help="Also run a training pass on random images, and show the types and kernels that each "
    "layer used, its headroom before overflow, and the fraction of its gradient that underflowed.",
)
@options.common
def command(audit: bool, as_json: bool, **flags: Any) -> None:
    """Show a model's layers, shapes, cost and inference plan."""
    from halfstep.commands.model_options import ModelOptions
    from halfstep.commands.sessions import summarize_session

    model, observed = ModelOptions(**flags), None
    if not audit and model.in_session():
        operations, plan, report = summarize_session(model)
    else:
        from halfstep.commands.inspect import summarize

        net, plan, report, observed = summarize(model, audit)
        operations = {node.name: node.op for node in net.graph.nodes}
    if as_json:
        show_json(report | ({"audit": observed.as_json()} if observed else {}))
        return
    _show_layers(report, operations)
    _show_totals(report, plan)
    if observed:
        show("\nA training pass on random images", style="bold")
        show(str(observed))


def _settings(op: Op) -> str:
    """What tells one layer of a kind from the next: `3x3/2 norm leaky`."""
    if isinstance(op, maps.Antialiased):
        return f"{_settings(op.op)} blur/{op.stride[0]}"
    words: list[str] = []
    if isinstance(op, ops.Pool):
        words.append(op.mode)
    if isinstance(op, ops.Conv | maps.Local | ops.Pool):
        stride = str(op.stride[0]) if op.stride[0] == op.stride[1] else ops.describe(op.stride)
        words.append(f"{ops.describe(op.kernel)}/{stride}".removesuffix("/1"))
    if isinstance(op, ops.Conv) and op.groups > 1:
        words.append(f"g{op.groups}")
    if isinstance(op, ops.Conv | ops.Linear) and op.norm:
        words.append("norm")
    if isinstance(op, heads.Head):
        words.append(f"{op.classes} classes")
    activation = getattr(op, "activation", op)
    if isinstance(activation, ops.Activation) and activation != ops.LINEAR:
        words.append(activation.function)
    return " ".join(words)


def _count(number: int) -> str:
    for unit, size in (("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if number >= size:
            return f"{number / size:.1f}{unit}"
    return str(number or "")


def _show_layers(report: Row, operations: dict[str, Op]) -> None:
    headings = ("layer", "kind", "from", "output", "params", "MACs", "stored", "runs in")
    rows = table(*headings, left=(0, 1, 2, 6, 7))
    notes: dict[str, int] = {}
    previous = next(iter(report["inputs"]), "")
    for layer in report["layers"]:
        name = layer["name"]
        runs_in = layer["kernel"] or layer["resolved"]["forward_type"].replace("input", "")
        if layer["reason"]:
            runs_in += f" [{notes.setdefault(layer['reason'], len(notes) + 1)}]"
        rows.add_row(
            name,
            f"{layer['kind']} {_settings(operations[name]) if name in operations else ''}".rstrip(),
            "" if layer["inputs"] == (previous,) else shortened(",".join(layer["inputs"]), 48),
            describe(layer["shape"]),
            _count(layer["parameters"]),
            _count(layer["multiply_adds"]),
            "+".join(layer["stored"]),
            runs_in,
        )
        previous = name
    show(rows)
    show()
    for reason, number in notes.items():
        show(f"[{number}] {reason}")


def _show_totals(report: Row, plan: "Plan") -> None:
    stored = ", ".join(f"{count} tensors in {name}" for name, count in report["stored"].items())
    totals = {
        "Input": ", ".join(map(describe, report["inputs"].values())),
        "Classes": some_of(report["names"]),
        "Parameters": f"{report['parameters']:,}",
        "Cost": f"{_count(report['multiply_adds']) or 0} multiply-adds (MACs) an image",
        "Weights": stored or "none given",
        "Trained on": f"{report['seen']:,} images" if report["seen"] else "",
        "Plan": plan.summary(),
    }
    for label, text in totals.items():
        if text:
            show(f"{label:<11} {text}")
