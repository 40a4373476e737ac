"""Every operation, by the name under which a model file stores it."""

from dataclasses import is_dataclass

from halfstep.ir import arithmetic, decoded, heads, losses, maps, ops, reshaping, ssd
from halfstep.ir.graph import Op

OPERATIONS: dict[str, type[Op]] = {
    name: member
    for module in (ops, arithmetic, reshaping, losses, maps, heads, ssd, decoded)
    for name, member in vars(module).items()
    if isinstance(member, type) and issubclass(member, Op) and is_dataclass(member)
    if member is not heads.Head
}
