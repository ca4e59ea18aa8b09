"""Counts kernel launches, host syncs and memory traffic in the text of optimized XLA:GPU HLO.

A loop with a known trip count is multiplied out. Any other loop counts as one iteration and one
host sync, because the host reads its predicate. A conditional counts as one host sync and its most
expensive branch. Bytes are those that each kernel's operands and results occupy, or the slices of
them that it touches. A Mosaic kernel counts only the results that it does not update in place,
since its reads are opaque to XLA. Fusion bytes exclude custom calls: cuBLAS and Mosaic.
"""

import dataclasses
import math
import re
from typing import NamedTuple

_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) \(.*?\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_INSTRUCTION = re.compile(r"%(\S+) = (\(.*?\)|\S+) ([a-z][\w-]*)\(([^()]*)\)(.*)")
_REFERENCE = re.compile(r"%([\w.-]+)")
_ALIASES = {"bitcast", "get-tuple-element", "tuple", "opt-barrier"}
_NO_LAUNCH = {*_ALIASES, "parameter", "constant", "after-all", "partition-id", "replica-id"}
_SLICES = {"slice", "dynamic-slice", "gather"}
_UPDATE_OPERAND_INDEX = {"dynamic-update-slice": 1, "scatter": -1}


class Instruction(NamedTuple):
    shape: str
    opcode: str
    operands: list[str]
    attributes: str


Computation = dict[str, Instruction]


@dataclasses.dataclass(frozen=True, order=True)
class Counts:
    launches: int = 0
    host_syncs: int = 0
    bytes: int = 0
    fusion_bytes: int = 0

    def __add__(self, other: Counts) -> Counts:
        pairs = zip(dataclasses.astuple(self), dataclasses.astuple(other), strict=True)
        return Counts(*map(sum, pairs))

    def __mul__(self, factor: int) -> Counts:
        return Counts(*(count * factor for count in dataclasses.astuple(self)))


class Region(NamedTuple):
    """The entry computation, a loop body or a branch. `counts` include those of `children`."""

    label: str
    counts: Counts
    children: list[Region]


def count_shape_bytes(shape: str) -> int:
    """Returns the size of an HLO shape such as `(bf16[8,128]{1,0}, pred[])`."""
    arrays = re.findall(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]", shape)
    return sum(
        int(bit_count or 8) * math.prod(map(int, re.findall(r"\d+", dimensions))) // 8
        for bit_count, dimensions in arrays
    )


def analyze_module(hlo_text: str) -> Region:
    return _analyze_region(_parse_module(hlo_text), "ENTRY", "entry")


def count_weight_gather_bytes(hlo_text: str) -> tuple[int, int]:
    """Returns the bytes of gathered bf16 matrices whose transfer spans a matmul, and of all.

    The body of a loop counts once.
    """
    overlapped_bytes = total_bytes = 0
    computations = _parse_module(hlo_text)
    for computation in computations.values():
        matmul_count, counts_at_start = 0, {}  # The instructions are in the order of the schedule.
        for name, (shape, opcode, operands, attributes) in computation.items():
            callees = [computations.get(each, {}) for each in _REFERENCE.findall(attributes)]
            texts = [attributes, *(each.attributes for body in callees for each in body.values())]
            matmul_count += opcode != "while" and any("cublas" in text for text in texts)
            counts_at_start[name] = matmul_count
            if opcode in ("all-gather", "all-gather-done"):
                size = count_shape_bytes(" ".join(re.findall(r"bf16\[\d+,\d+\]", shape)))
                total_bytes += size
                if opcode == "all-gather-done" and counts_at_start[operands[0]] < matmul_count:
                    overlapped_bytes += size
    return overlapped_bytes, total_bytes


def _parse_module(hlo_text: str) -> dict[str, Computation]:
    return {
        "ENTRY" if is_entry else name: {
            instruction: Instruction(shape, opcode, _REFERENCE.findall(operands), attributes)
            for instruction, shape, opcode, operands, attributes in _INSTRUCTION.findall(body)
        }
        for is_entry, name, body in _COMPUTATION.findall(hlo_text)
    }


def _analyze_region(computations: dict[str, Computation], name: str, label: str) -> Region:
    counts, children = Counts(), []
    for instruction in computations[name].values():
        opcode, attributes = instruction.opcode, instruction.attributes
        callees = [each for each in _REFERENCE.findall(attributes) if each in computations]
        if opcode == "while":
            body_name = re.search(r"body=%([\w.-]+)", attributes)[1]
            known = re.search(r'"known_trip_count":\{"n":"(\d+)"', attributes)
            body = _analyze_region(computations, body_name, f"loop x {known[1] if known else '?'}")
            counts += body.counts * int(known[1]) if known else body.counts + Counts(1, 1)
            children.append(body)
        elif opcode in ("conditional", "call"):
            branches = [_analyze_region(computations, callee, opcode) for callee in callees]
            children.append(max(branches, key=lambda branch: branch.counts))
            counts += children[-1].counts + Counts(host_syncs=int(opcode == "conditional"))
        elif opcode not in _NO_LAUNCH and not opcode.endswith(("-done", "-update")):
            counts += _count_launch(computations, computations[name], instruction, callees)
    return Region(label, counts, children)


def _count_launch(
    computations: dict[str, Computation],
    scope: Computation,
    instruction: Instruction,
    callees: list[str],
) -> Counts:
    if instruction.opcode.startswith("fusion"):
        # A fusion can also wrap a custom call, to slice its operands without a copy.
        body = computations[callees[0]]
        calls = [each for each in body.values() if each.opcode == "custom-call"]
        if calls:
            return _count_launch(computations, body, calls[0], [])
        return Counts(1, 0, *[_count_kernel_bytes(body)] * 2)
    if "mosaic_gpu" in instruction.attributes:
        aliases = re.findall(r"\}: \((\d+), \{\}\)", instruction.attributes)
        in_place = (scope[instruction.operands[int(index)]].shape for index in aliases)
        return Counts(
            1, 0, count_shape_bytes(instruction.shape) - count_shape_bytes(" ".join(in_place))
        )
    operands = {
        operand: scope[operand]._replace(opcode="parameter", operands=[])
        for operand in instruction.operands
    }
    byte_count = _count_kernel_bytes(operands | {"ROOT": instruction})
    return Counts(1, 0, byte_count, 0 if instruction.opcode == "custom-call" else byte_count)


def _count_kernel_bytes(kernel: Computation) -> int:
    """Sums the bytes of parameters read and results written. The root is the last instruction."""

    def count_read_bytes(name: str) -> int:
        byte_count = 0
        for user_name, user in kernel.items():
            if name not in user.operands:
                continue
            is_first_operand = user.operands[0] == name
            if user.opcode == "bitcast":
                byte_count += count_read_bytes(user_name)
            elif is_first_operand and user.opcode in _SLICES:
                byte_count += count_shape_bytes(user.shape)
            elif not (is_first_operand and user.opcode in _UPDATE_OPERAND_INDEX):
                byte_count += count_shape_bytes(kernel[name].shape)
        return min(byte_count, count_shape_bytes(kernel[name].shape))

    def count_written_bytes(result: Instruction) -> int:
        if result.opcode in _ALIASES:
            return sum(count_written_bytes(kernel[operand]) for operand in result.operands)
        if result.opcode in _UPDATE_OPERAND_INDEX:
            result = kernel[result.operands[_UPDATE_OPERAND_INDEX[result.opcode]]]
        return count_shape_bytes(result.shape)

    parameters = [name for name, each in kernel.items() if each.opcode == "parameter"]
    return sum(map(count_read_bytes, parameters)) + count_written_bytes([*kernel.values()][-1])
