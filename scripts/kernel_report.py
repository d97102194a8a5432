#!/usr/bin/env python3
"""Reads the machine code (SASS) of the memory-bound CUDA kernels, prints a table, and fails if one has become slow.

It needs cuobjdump and nvdisasm: from scripts/wheel, or on the PATH. docs/cuda.md explains each column.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

KERNELS = ("norm", "norm_backward", "rope", "logit_statistics", "cross_entropy", "sum_down", "embedding_backward")
FEWEST_LOADS_IN_FLIGHT = 4
RMS_NORM_INSTRUCTIONS = 150  # For 8 elements of bf16. The count must be under this.
TOOLS = ("cuobjdump", "nvdisasm")
SKIPPED = 77  # The exit status that ctest is told to count as a skip.

# An instruction is printed with its address and its two 64-bit words, the second on a line of its own.
INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/ +(@!?\w+ )?(\S+) ?([^;]*);.*\n +/\* (0x[0-9a-f]{16})")


@dataclass
class Instruction:
    address: int
    predicated: bool
    opcode: str
    operands: str
    sets: int  # The scoreboard that stays raised until its result arrives, from 0 to 5, or 7 for none.
    waits: int  # A bit for each scoreboard that must fall before it starts.

    def is_a(self, *names: str) -> bool:
        return self.opcode.split(".")[0] in names

    def moves_16_bytes(self, *names: str) -> bool:
        return self.is_a(*names) and ".128" in self.opcode

    def loop_start(self) -> int | None:
        """Where it goes, if it is a branch backward. The branch to itself after a kernel's end is no loop."""
        target = int(self.operands.split()[-1], 16) if self.is_a("BRA") else self.address
        return target if target < self.address else None


@dataclass
class Kernel:
    arch: str
    name: str
    registers: int
    stack_bytes: int
    code: list[Instruction]

    @property
    def family(self) -> str:
        return self.name.split("_kernel")[0]

    @property
    def takes_single_elements(self) -> bool:
        return re.search(r"Vector<\w+, 1>", self.name) is not None

    def loads_in_flight(self) -> int:
        """The most 16-byte loads that are issued and not yet waited for, reading the code from top to bottom."""
        most = 0
        pending: list[int] = []
        for instruction in self.code:
            # To be safe, waiting for a load counts as waiting for all before it, and a jump as waiting for all.
            while any(instruction.waits >> scoreboard & 1 for scoreboard in pending):
                pending.pop(0)
            if instruction.is_a("BRA", "EXIT", "RET") and not instruction.predicated:
                pending.clear()
            if instruction.moves_16_bytes("LDG", "LD"):
                pending.append(instruction.sets)
            most = max(most, len(pending))
        return most

    def instructions_for_8(self) -> float | None:
        """Every instruction of the loop over rows, or else of the kernel, over the elements that it writes.

        Both sides of each branch count, so no thread runs more. With a call or an inner loop that would not hold,
        and there is no figure.
        """
        code = self.code
        stores = [each.address for each in code if each.moves_16_bytes("STG", "ST")]
        if not stores:
            return None
        for last in self.code:
            start = last.loop_start()
            if start is not None and start <= stores[0] and stores[-1] < last.address:
                code = [each for each in self.code if start <= each.address <= last.address]
                break
        if any(each.is_a("CALL") or each.loop_start() is not None for each in code[:-1]):
            return None
        outputs = 2 if self.family == "norm" else 1  # It writes each element's total too.
        elements = len(stores) / outputs * (8 if "BFloat16" in self.name else 4)
        return 8 * len(code) / elements

    def faults(self) -> Iterator[str]:
        if self.stack_bytes > 0 or any(each.is_a("LDL", "STL") for each in self.code):
            yield "spills to local memory"
        if generic := sum(each.is_a("LD", "ST") for each in self.code):
            yield f"has {generic} generic loads and stores"
        if self.takes_single_elements:
            return
        if (loads := self.loads_in_flight()) < FEWEST_LOADS_IN_FLIGHT:
            yield f"has at most {loads} loads in flight, and needs {FEWEST_LOADS_IN_FLIGHT}"
        if self.family == "norm" and self.name.endswith("false>") and "<float" not in self.name:
            count = self.instructions_for_8()
            if count is None:
                yield f"has loops or calls, so nothing keeps it under {RMS_NORM_INSTRUCTIONS} instructions"
            elif count >= RMS_NORM_INSTRUCTIONS:
                yield f"takes {count:.0f} instructions for 8 elements, and must take under {RMS_NORM_INSTRUCTIONS}"


def output_of(*command: str) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def read_kernels(path: str) -> Iterator[Kernel]:
    names = output_of("cuobjdump", "-res-usage", path)
    if not any(f"{family}_kernel" in names for family in KERNELS):
        return  # Disassembling the other objects would take most of the time.
    for section in output_of("cuobjdump", "-res-usage", "-sass", path).split("Fatbin elf code:")[1:]:
        arch = re.findall(r"arch = (\w+)", section)[0]
        usage = {name: rest for name, *rest in re.findall(r"Function (\S+):\s+REG:(\d+) STACK:(\d+)", section)}
        for function in section.split("Function : ")[1:]:
            symbol = function.split()[0]
            signature = re.sub(r"^void |(\w+|\(anonymous namespace\))::", "", output_of("c++filt", symbol))
            code = [
                Instruction(int(address, 16), bool(guard), opcode, operands, word >> 46 & 7, word >> 52 & 63)
                for address, guard, opcode, operands, high in INSTRUCTION.findall(function)
                for word in [int(high, 16)]
            ]
            while code[-1].is_a("NOP"):
                code.pop()
            registers, stack_bytes = map(int, usage[symbol])
            yield Kernel(arch, signature.split("(")[0].replace("> >", ">>"), registers, stack_bytes, code)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("objects", nargs="+", help="the object files that nvcc made from kernels/cuda")
    objects = parser.parse_args().objects
    wheels = [str(Path(__file__).resolve().parents[1] / "build" / tool / "nvidia/cu13/bin") for tool in TOOLS]
    os.environ["PATH"] = os.pathsep.join([*wheels, *os.get_exec_path()])
    for tool in TOOLS:
        if not shutil.which(tool):
            print(f"{tool} was not found; run scripts/wheel {tool}.", file=sys.stderr)
            return SKIPPED

    kernels = [each for path in objects for each in read_kernels(path) if each.family in KERNELS]
    kernels.sort(key=lambda each: (each.arch, KERNELS.index(each.family), each.name))

    print("| GPU | Kernel | Registers | Stack bytes | Loads in flight | Instructions for 8 elements |")
    print("|---|---|--:|--:|--:|--:|")
    for each in kernels:
        if not each.takes_single_elements:
            count = each.instructions_for_8()
            cells = [each.arch, f"`{each.name}`", each.registers, each.stack_bytes, each.loads_in_flight()]
            print("|", " | ".join(map(str, cells)), "|", "" if count is None else f"{count:.0f}", "|")

    faults = [f"{each.name} for {each.arch} {fault}." for each in kernels for fault in each.faults()]
    found = {each.family for each in kernels if not each.takes_single_elements}
    faults += [f"No object has {family}_kernel." for family in KERNELS if family not in found]
    for fault in faults:
        print(fault, file=sys.stderr)
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
