"""Reads PTX into flat instructions on numbered registers, for warp.cc.

The kernels have no recursion, so each function's registers, frame and parameters have one fixed place.
"""

import ctypes
import re
from dataclasses import dataclass, field

import numpy as np

LOCAL, SHARED, POISON = 1 << 60, 1 << 61, 0x7FF8DEAD7FF8DEAD
WINDOWS = {"local": LOCAL, "param": LOCAL, "shared": SHARED, "global": 0, "const": 0}
SPECIAL = {"_": 0, "%tid.x": 1, "%ctaid.x": 2, "%ntid.x": 3, "carry": 4}
STEERING = {"bra": -1, "return": -2, "exit": -3, "barrier": -4, "shfl.idx": -5, "shfl.bfly": -6}
INSTRUCTION = np.dtype(
    [("opcode", "i4"), ("guard", "i4", 2), ("operands", "i4", 5), ("offset", "i8"), ("alignment", "i8")]
)
# Rounding to nearest is the host's too, an approximation is computed exactly, and the others are hints.
_NO_EFFECT = re.compile(r"\.(rn|uni|nc|volatile|approx\.ftz|approx|full)\b")
_IGNORED = re.compile(r"//.*|^\s*\.(version|target|address_size|maxntid|pragma)\b.*", re.MULTILINE)
_HEADER = (
    r"(?:\.visible\s+)?\.(?P<kind>func|entry)\s+(?:\((?P<result>[^)]*)\))?\s*"
    r"(?P<name>\w+)\s*\((?P<parameters>[^)]*)\)"
)
_TOKEN = re.compile(
    rf"\s*(?:{_HEADER}\s*(?P<opens>[;{{])|(?P<brace>[{{}}])|(?P<label>[$\w]+):|(?P<statement>[^;]+);)"
)
_VARIABLE = re.compile(
    r"\.(?P<space>local|param|shared|global|const)\s+(?:\.align \d+\s+)?\.[a-z](?P<bits>\d+)\s+"
    r"(?:\.ptr\s+\.align \d+\s+)?"
    r"(?P<name>[$\w]+)(?:\[(?P<count>\d+)\])?(?:\s*=\s*\{(?P<values>.*)\})?",
    re.DOTALL,
)


class UnknownPtx(Exception):
    """The emulator never guesses."""


@dataclass
class Function:
    result: int | None  # Places in local memory.
    parameters: dict[str, tuple[int, int]]  # Place and bytes.
    return_address: int  # A register.
    is_kernel: bool


@dataclass
class Scope:
    names: dict[str, int] = field(default_factory=dict)  # The register of a register, or of an address.
    banks: set[str] = field(default_factory=set)  # Declared as %r<10>.


class Program:
    def __init__(self, ptx, handlers):
        self.opcodes = {name: number for number, name in enumerate(handlers)} | STEERING
        self.registers, self.numbers = [POISON] * len(SPECIAL), {}
        self.sizes = {"local": 0, "shared": 0}
        self.globals, self.functions, self.labels = [], {}, {}
        self.rows, self.sources = [], []  # For each instruction, also its function and its text.
        self.scopes, self.function, self.guard, self.text = [Scope(dict(SPECIAL))], None, (0, 0), ""
        self.tokens = list(_TOKEN.finditer(_IGNORED.sub("", ptx)))
        for self.position, token in enumerate(self.tokens):  # noqa: B020
            self.read(token)
        self.code = np.array(
            [(*row[:3], self.labels.get(row[3], row[3]), row[4]) for row in self.rows], INSTRUCTION
        )
        self.first_values = np.array(self.registers, np.uint64)

    def read(self, token):
        if token["name"]:
            self.header(token)
        elif token["brace"] == "{":
            self.scopes.append(Scope())
        elif token["brace"]:
            self.scopes.pop()
        elif token["label"]:
            self.labels[token["label"]] = len(self.rows)
        elif (text := " ".join(token["statement"].split())).startswith("."):
            self.declare(text)
        else:
            self.instruction(text)

    # Declarations.

    def header(self, token):
        name, result = token["name"], _VARIABLE.search(token["result"] or "")
        if name not in self.functions:
            variables = _VARIABLE.finditer(token["parameters"])
            parameters = {each["name"]: (self.allocate("local", each), _bytes(each)) for each in variables}
            place = result and self.allocate("local", result)
            self.functions[name] = Function(place, parameters, self.new_register(), token["kind"] == "entry")
        if token["opens"] == "{":
            self.function, self.labels[name] = name, len(self.rows)
            function = self.functions[name]
            places = {each: place for each, (place, _) in function.parameters.items()}
            places |= {result["name"]: function.result} if result else {}
            self.scopes.append(Scope({each: self.number(place) for each, place in places.items()}))

    def allocate(self, space, variable):
        place = -(-self.sizes[space] // 16) * 16
        self.sizes[space] = place + _bytes(variable)
        return place

    def declare(self, text):
        scope = self.scopes[-1]
        if registers := re.fullmatch(r"\.reg ?\.\w+ (.*)", text):
            for name in _items(registers[1]):
                if "<" in name:
                    scope.banks.add(name.partition("<")[0])
                else:
                    scope.names[name] = self.new_register()
        elif variable := _VARIABLE.fullmatch(text):
            scope.names[variable["name"]] = self.number(self.place_of(variable))
        else:
            raise UnknownPtx(text)

    def place_of(self, variable):
        if variable["space"] in self.sizes:
            return self.allocate(variable["space"], variable)
        if variable["space"] == "param":  # An argument or the result of the next call: the callee's own.
            following = (self.tokens[i]["statement"] or "" for i in range(self.position, len(self.tokens)))
            result, name, arguments = _call(next(text for text in following if text.startswith("call")))
            callee = self.functions[name]
            places = dict(zip(arguments, (place for place, _ in callee.parameters.values()), strict=True))
            return (places | {result: callee.result})[variable["name"]]
        values = np.zeros(int(variable["count"] or 1), f"u{int(variable['bits']) // 8}")
        given = list(map(_number, _items(variable["values"] or "")))
        values[: len(given)] = given
        self.globals.append(ctypes.create_string_buffer(values.tobytes(), values.nbytes))
        return ctypes.addressof(self.globals[-1])

    # Operands.

    def new_register(self, value=POISON):
        self.registers.append(value)
        return len(self.registers) - 1

    def number(self, value):
        if (value := value % 2**64) not in self.numbers:
            self.numbers[value] = self.new_register(value)
        return self.numbers[value]

    def operand(self, text):
        if text[0] in "-0123456789":
            return self.number(_number(text))
        for scope in reversed(self.scopes):
            if text not in scope.names and text.rstrip("0123456789") in scope.banks:
                scope.names[text] = self.new_register()
            if text in scope.names:
                return scope.names[text]
        raise UnknownPtx(f"the operand {text} in {self.text}")

    # Instructions.

    def emit(self, opcode, *operands, offset=0, alignment=1):
        if opcode not in self.opcodes:
            raise UnknownPtx(self.text)
        numbers = [self.operand(each) if isinstance(each, str) else each for each in operands]
        self.rows.append((self.opcodes[opcode], self.guard, (*numbers, 0, 0, 0, 0, 0)[:5], offset, alignment))
        self.sources.append((self.function, self.text))

    def instruction(self, text):
        negated, guard, opcode, rest = re.fullmatch(r"(?:@(!?)(\S+) )?(\S+) ?(.*)", text).groups()
        self.text, self.guard = text, (self.operand(guard), not negated) if guard else (0, 0)
        opcode = re.sub(r"\.b(?=\d)", ".u", _NO_EFFECT.sub("", opcode))
        name, *modifiers = opcode.split(".")
        if special := getattr(self, f"lower_{name}", None):
            special(modifiers, _items(rest))
        else:
            self.emit(opcode if name == "not" else opcode.replace(".pred", ".u64"), *_items(rest))

    def lower_ld(self, modifiers, operands, opcode="ld"):
        *spaces, kind = (each for each in modifiers if each not in ("v2", "v4"))
        if not set(spaces) <= set(WINDOWS):
            raise UnknownPtx(self.text)
        values, size = _items(operands[0].strip("{}")), int(kind[1:]) // 8
        base, _, offset = operands[1].strip("[]").partition("+")
        first = int(offset or 0) + sum(WINDOWS[space] for space in spaces)
        # A load into its own address register comes last.
        for i, value in sorted(enumerate(values), key=lambda pair: pair[1] == base):
            alignment = size * (1 if i else len(values))
            self.emit(
                f"{opcode}.{kind.replace('f', 'u')}",
                value,
                base,
                offset=first + i * size,
                alignment=alignment,
            )

    def lower_st(self, modifiers, operands):
        self.lower_ld(modifiers, operands[::-1], "st")

    def lower_mov(self, modifiers, operands):
        (kind,), (result, value) = modifiers, operands
        if value == "%clock64":
            self.emit("clock", result)
        elif value.startswith("{"):
            self.emit(f"pack.{kind}", result, *_items(value[1:-1]))
        elif result.startswith("{") and kind == "u64":
            low, high = _items(result[1:-1])
            self.emit("mov.u32", low, value)
            self.emit("shr.u64", high, value, "32")
        elif kind == "pred":
            self.emit("setp.ne.u64", result, value, "0")
        else:
            self.emit(f"mov.{kind}", result, value)

    def lower_cvta(self, modifiers, operands):
        self.emit(
            "sub.u64" if "to" in modifiers else "add.u64", *operands, self.number(WINDOWS[modifiers[-2]])
        )

    def lower_bra(self, modifiers, operands):
        self.emit("bra", offset=operands[0])

    def lower_call(self, modifiers, operands):
        name = _call(self.text)[1]
        self.emit("mov.u64", self.functions[name].return_address, self.number(len(self.rows) + 2))
        self.emit("bra", offset=name)

    def lower_ret(self, modifiers, operands):
        function = self.functions[self.function]
        self.emit("exit" if function.is_kernel else "return", function.return_address)

    def lower_bar(self, modifiers, operands):
        whole_warp = modifiers == ["warp", "sync"] and operands == ["-1"]
        self.emit("barrier" if whole_warp else "a barrier of some lanes")

    def lower_shfl(self, modifiers, operands):
        """Only across a whole warp, as the kernels use it: the last two operands say so, and are not read."""
        result, _, _in_range = operands[0].partition("|")
        self.emit(f"shfl.{modifiers[1]}", result, *operands[1:3])


def _items(text):
    """Separated by commas, except within braces or parentheses."""
    return [item.strip() for item in re.findall(r"\s*(\{[^}]*\}|\([^)]*\)|[^,]+)", text)]


def _number(text):
    return int(text[2:], 16) if text[:2].lower() in ("0f", "0d") else int(text.removesuffix("U"), 0)


def _bytes(variable):
    return int(variable["bits"]) // 8 * int(variable["count"] or 1)


def _call(text):
    """Its result, the function, and its arguments."""
    result, name, arguments = re.search(
        r"call\S*\s+(?:\((\w+)\),\s*)?(\w+),\s*\((.*)\)", text, re.DOTALL
    ).groups()
    return result, name, _items(arguments.strip())
