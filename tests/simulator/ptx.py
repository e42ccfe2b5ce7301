"""Turn a PTX kernel into the listing that `native/decoder.h` reads.

Calls are inlined, variables become addresses, labels become positions, and every operand becomes
the number of a register or of a constant. What an instruction does is left to the decoder.
"""

import re
import struct
from collections import ChainMap
from dataclasses import dataclass, field

# As in native/memory.h. Shared memory is addressed by plain offsets.
LOCAL, CONSTANT = (((1 << 12) + window) << 38 for window in (1, 2))
# As `Register` in native/machine.h.
SINK = "_"
SPECIAL_REGISTERS = [
    SINK,
    "%laneid",
    *(f"%{name}.{axis}" for name in ("tid", "ntid", "ctaid", "nctaid") for axis in "xyz"),
]

_IGNORED = re.compile(r"//.*|^[ \t]*\.(?:version|target|address_size|loc|file)\b.*", re.MULTILINE)
_TOKEN = re.compile(
    r"""\s*(?:
        (?P<brace>[{}])
      | (?P<label>[\w$]+):(?!:)
      | (?P<header>(?:\.(?:visible|weak|extern)\s+)*\.(?:entry|func)[^{;]*);?
      | (?P<statement>[^;]*);
    )""",
    re.VERBOSE,
)
_HEADER = re.compile(r"\.(?:entry|func)\s*(?:\(([^)]*)\))?\s*([\w$]+)\s*(?:\(([^)]*)\))?")
_VARIABLE = re.compile(
    r"""\.(?P<space>shared|local|param|global|const)\b.*?\.[bsuf](?P<bits>\d+)\s.*?
        (?P<name>[\w$]+)(?:\[(?P<length>\d*)\])?\s*(?:=(?P<values>.*))?$""",
    re.VERBOSE | re.DOTALL,
)
_INSTRUCTION = re.compile(r"(?:@(!?)(\S+)\s+)?(\S+)\s*(.*)", re.DOTALL)
_OPERAND = re.compile(r"[^\s,(){}|\[\]]+")
_OFFSET = re.compile(r"\+\s*(-?\d+)\s*\]")


@dataclass
class Function:
    parameters: list[str]  # declarations, with that of the result first
    max_threads: int
    body: list[tuple[int, str, str]] = field(default_factory=list)  # line, kind of token, text


@dataclass(slots=True)
class Instruction:
    line: int
    opcode: str
    operands: list[str | int]  # a register's name, or a constant
    guard: str = SINK
    is_negated: bool = False
    offset: int | str = 0  # of an address, or the label of a branch


class Module:
    """The functions and variables of one PTX text."""

    def __init__(self, ptx: str) -> None:
        self.functions: dict[str, Function] = {}
        self.variables: list[str] = []
        ptx = _IGNORED.sub("", ptx)
        depth, line, position = 0, 1, 0
        for token in _TOKEN.finditer(ptx):
            kind = token.lastgroup
            text = token[kind].strip()
            line += ptx.count("\n", position, token.start(kind))
            position = token.start(kind)
            if kind == "brace":
                depth += 1 if text == "{" else -1
            elif kind == "header":
                result, name, parameters = _HEADER.search(text).groups("")
                bound = re.search(r"\.maxntid (\d+)", text)
                declared = [part for part in f"{result},{parameters}".split(",") if part.strip()]
                function = Function(declared, int(bound[1]) if bound else 1024)
                if ".extern" not in text:
                    self.functions[name] = function
            elif depth == 0:
                self.variables.append(text)
            else:
                function.body.append((line, kind, text))

    def listing(self, name: str, is_own: bool) -> str:
        """That of the kernel `name`."""
        return _Kernel(self, name).listing(is_own)


class _Kernel:
    def __init__(self, module: Module, name: str) -> None:
        self.module, self.name = module, name
        self.code: list[Instruction] = []
        self.labels: dict[str, int] = {}
        self.constant_memory = bytearray()
        self.shared_bytes = self.local_bytes = 0
        self.dynamic_arrays: set[str] = set()

        entry, addresses = module.functions[name], ChainMap()
        self.parameters = []
        for declaration in entry.parameters:
            start = len(self.constant_memory)
            size = self.declare(declaration.replace(".param", ".const"), addresses)
            self.parameters += [start, size]
        for declaration in module.variables:
            self.declare(declaration, addresses)
        self.add_body(entry, addresses, scope="")
        self.code.append(Instruction(0, "exit", []))

    def declare(self, declaration: str, addresses: ChainMap) -> int:
        """Give a variable an address, and return its size."""
        found = _VARIABLE.search(declaration.strip())
        width = int(found["bits"]) // 8
        size = width * int(found["length"] or 1)
        if found["space"] == "shared" and found["length"] == "":
            self.dynamic_arrays.add(found["name"])
        elif found["space"] == "shared":
            addresses[found["name"]] = self.shared_bytes
            self.shared_bytes += _padded(size)
        elif found["space"] in ("local", "param"):
            addresses[found["name"]] = LOCAL + self.local_bytes
            self.local_bytes += _padded(size)
        else:
            addresses[found["name"]] = CONSTANT + len(self.constant_memory)
            values = [_number(word, "") for word in _OPERAND.findall(found["values"] or "")]
            data = b"".join(value.to_bytes(8, "little")[:width] for value in values)
            self.constant_memory += data.ljust(_padded(size), b"\0")
        return size

    def add_body(self, function: Function, addresses: ChainMap, scope: str) -> None:
        """`scope` sets the registers and labels of each inlined call apart."""
        for line, kind, text in function.body:
            if kind == "label":
                self.labels[scope + text] = len(self.code)
            elif text.startswith((".reg", ".pragma")) or not text:
                pass
            elif text.startswith("."):
                self.declare(text, addresses)
            else:
                self.add_instruction(line, text, addresses, scope)
        self.labels[scope + "return"] = len(self.code)

    def add_instruction(self, line: int, text: str, addresses: ChainMap, scope: str) -> None:
        negation, guard, opcode, rest = _INSTRUCTION.match(text).groups()
        opcode = re.sub(r"::\w+", "", opcode)
        name = opcode.partition(".")[0]
        new = Instruction(line, opcode, [], scope + guard if guard else SINK, bool(negation))
        if offset := _OFFSET.search(rest):
            new.offset, rest = int(offset[1]), _OFFSET.sub("]", rest)
        words = _OPERAND.findall(rest)

        if name == "call":
            assert not guard, text
            return self.add_call(line, words, addresses)
        if name == "bra" or (name == "ret" and scope):
            new.opcode, new.offset = "bra", scope + (words.pop() if words else "return")
        elif name == "mov" and "{" in rest:
            new.opcode = opcode.replace("mov", "unpack" if rest.startswith("{") else "pack")
        elif name == "shfl" and "|" not in rest:
            words.insert(1, SINK)
        elif name == "red":
            new.opcode, words = opcode.replace("red", "atom"), [SINK, *words]

        for word in words:
            if word[0] == "!":
                self.code.append(Instruction(line, "not.pred", ["negated", scope + word[1:]]))
                new.operands.append("negated")
            elif word[0] in "-0123456789" or word == "WARP_SZ":
                new.operands.append(_number(word, opcode))
            elif word in SPECIAL_REGISTERS or word in self.dynamic_arrays:
                new.operands.append(word)
            else:
                new.operands.append(addresses.get(word, scope + word))
        return self.code.append(new)

    def add_call(self, line: int, words: list[str], addresses: ChainMap) -> None:
        """Arguments and results lie in local memory, which the callee's names then stand for."""
        callee = next((self.module.functions[w] for w in words if w in self.module.functions), None)
        if callee is None:  # a failed assertion, or printf
            return self.code.append(Instruction(line, "trap", []))
        names = [_VARIABLE.search(declaration.strip())["name"] for declaration in callee.parameters]
        passed = [addresses[word] for word in words if word not in self.module.functions]
        own = addresses.new_child(dict(zip(names, passed, strict=True)))
        return self.add_body(callee, own, scope=f"{len(self.code)}:")

    def listing(self, is_own: bool) -> str:
        # Dynamic shared memory comes after the static arrays.
        for instruction in self.code:
            instruction.operands = [
                self.shared_bytes if operand in self.dynamic_arrays else operand
                for operand in instruction.operands
            ]
        registers = _number_registers(self.code, set(self.labels.values()))
        constants: dict[int, int] = {}
        lines = []
        for new in self.code:
            operands = [
                registers[x] if isinstance(x, str) else ~constants.setdefault(x, len(constants))
                for x in new.operands
            ]
            offset = self.labels[new.offset] if isinstance(new.offset, str) else new.offset
            guard = registers[new.guard], int(new.is_negated)
            lines.append(_joined(new.line, new.opcode, *guard, offset, len(operands), *operands))
        max_threads = self.module.functions[self.name].max_threads
        return _joined(
            *(self.name, int(is_own), max(registers.values()) + 1, max_threads),
            *(self.shared_bytes, self.local_bytes),
            *(len(self.parameters) // 2, *self.parameters),
            *(len(self.constant_memory), *self.constant_memory),
            *(len(constants), *constants),
            *(len(lines), *lines),
        )


def _number_registers(code: list[Instruction], labelled: set[int]) -> dict[str, int]:
    """Registers that live between two labels share numbers, so that a warp's stay in the cache."""
    stretch, row_ranges, last_uses = 0, {}, {}
    lasting = dict.fromkeys(SPECIAL_REGISTERS)
    for position, instruction in enumerate(code):
        stretch += position in labelled
        results, sources = _results_and_sources(instruction)
        # What is read before it is written may come from an earlier turn of a loop.
        lasting.update((name, None) for name in sources if name not in row_ranges)
        for name in results + sources:
            if row_ranges.setdefault(name, stretch) != stretch:
                lasting[name] = None
            last_uses[name] = position

    numbers = {name: number for number, name in enumerate(lasting)}
    n_numbers, free = len(numbers), []
    for position, instruction in enumerate(code):
        names = [x for x in dict.fromkeys(instruction.operands) if isinstance(x, str)]
        for name in names:
            if name not in numbers:
                numbers[name] = free.pop() if free else n_numbers
                n_numbers = max(n_numbers, numbers[name] + 1)
        ended = {x for x in (*names, instruction.guard) if last_uses[x] == position}
        free += sorted(numbers[name] for name in ended if name not in lasting)
    return numbers


def _results_and_sources(instruction: Instruction) -> tuple[list[str], list[str]]:
    """The registers that are sure to be written, and all the others."""
    name = instruction.opcode.partition(".")[0]
    if instruction.guard != SINK or name in ("st", "bar", "barrier"):
        n_results = 0
    elif name in ("ld", "unpack"):
        n_results = len(instruction.operands) - 1
    else:
        n_results = 2 if name == "shfl" else 1
    results, sources = instruction.operands[:n_results], instruction.operands[n_results:]
    return results, [x for x in (*sources, instruction.guard) if isinstance(x, str)]


def _number(word: str, opcode: str) -> int:
    """The bits of a literal."""
    if word == "WARP_SZ":
        return 32
    if word[:2] in ("0f", "0F", "0d", "0D"):
        return int(word[2:], 16)
    if "." in word:
        return int.from_bytes(struct.pack("<f" if "f32" in opcode else "<d", float(word)), "little")
    return int(word.rstrip("U"), 0) % (1 << 64)


def _padded(size: int) -> int:
    """Every variable is aligned for the widest access."""
    return -(-size // 16) * 16


def _joined(*fields: object) -> str:
    return " ".join(map(str, fields))
