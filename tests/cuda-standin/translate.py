"""Rewrites the three things in preprocessed CUDA that no macro can turn into C++.

Line numbers stay as they are, so that reports point into the real source.
"""

import re
import sys

BOUNDS = r"__standin_bounds__\(((?:[^()]|\((?:[^()]|\([^()]*\))*\))*)\)"
KERNEL = re.compile(
    rf"__standin_kernel__([^(){{}};]*?)(?:{BOUNDS}([^(){{}};]*?))?(\w+)\s*\((?<!__\()"
)
SHARED = re.compile(r"((?:\b(?:extern|static|volatile)\s+)*)__standin_shared__([^;]*);")
ASM = re.compile(r"\b(?:asm|__asm__)\s*(?:volatile|__volatile__)?\s*\(")
STRING = re.compile(r'"((?:[^"\\]|\\.)*)"')
ALIGNED = re.compile(r"(?:__attribute__\(\(aligned\(([^()]*)\)\)\)|alignas\(([^()]*)\))")
LINE_MARKER = re.compile(r"^#.*$", re.MULTILINE)


class Untranslatable(Exception):
    pass


def translate(source: str) -> str:
    kernels = {match[4]: match[2] or "1024" for match in KERNEL.finditer(source)}
    source = KERNEL.sub(without_marks, source)
    source = inline_ptx(SHARED.sub(shared_memory, source))
    return source + "".join(
        f'\nstatic standin::Registration<{name}> standin_{name}("{name}", {threads});'
        for name, threads in kernels.items()
    )


def without_marks(kernel: re.Match[str]) -> str:
    return f"{kernel[1]}{line_breaks(kernel[2] or '')}{kernel[3] or ''} {kernel[4]}("


def shared_memory(match: re.Match[str]) -> str:
    """Makes each variable a reference to memory that the driver watches."""
    text = LINE_MARKER.sub("", match[1] + match[2])
    is_dynamic = "extern" in match[1]
    alignment = next((a or b for a, b in ALIGNED.findall(text)), "1")
    text = re.sub(r"\b(extern|static)\b", "", ALIGNED.sub("", text))
    first, *others = split(" ".join(text.split()), ",", "([<", ")]>")
    declarator = re.fullmatch(r"(.*?)(\w+\s*(?:\[.*\])?)\s*", first)
    if declarator is None:
        raise Untranslatable(f"can't read the declaration `__shared__ {text.strip()}`")
    element, references = declarator[1], []
    for variable in [declarator[2], *others]:
        name, bracket, extents = variable.strip().partition("[")
        kind = f"{element}{bracket}{extents}"
        if is_dynamic:
            place = f"*static_cast<standin::Same<{kind}>*>(standin::dynamic_shared())"
        else:
            least = f"max(alignof({element}), {alignment})"
            place = f'standin::shared<{kind}>({least}, "{name}")'
        references.append(f"static auto& {name} = {place};")
    return " ".join(references) + line_breaks(match[0])


def inline_ptx(source: str) -> str:
    pieces, done = [], 0
    for match in ASM.finditer(source):
        inside = split(source[match.end() :], ")", limit=1)[0]
        pieces += [source[done : match.start()], ptx_call(inside), line_breaks(inside)]
        done = match.end() + len(inside) + 1
    return "".join(pieces) + source[done:]


def ptx_call(statement: str) -> str:
    template, *sections = split(" ".join(LINE_MARKER.sub("", statement).split()), ":")
    bound = [
        STRING.sub("", operand, count=1).strip()
        for section in sections[:2]
        for operand in split(section, ",")
        if operand.strip()
    ]
    instruction = re.sub(r"\\[nt]|[{}\[\]]", " ", "".join(STRING.findall(template))).strip("; ")
    if not instruction:
        return 'asm volatile("" ::: "memory")'
    if ";" in instruction:
        raise Untranslatable(f"put one instruction in each asm statement, not `{instruction}`")
    mnemonic, _, operands = instruction.partition(" ")
    arguments = re.sub(r"%(\d+)", lambda number: bound[int(number[1])], operands)
    return f"standin::ptx::{re.sub(r'[.:]+', '_', mnemonic)}({arguments})"


def split(text: str, at: str, opens: str = "([", closes: str = ")]", limit: int = -1) -> list[str]:
    """Splits at a character, where it is outside all brackets and strings."""
    parts, start, depth = [], 0, 0
    for token in re.finditer(STRING.pattern + r"|<<|\S", text):
        if token[0] == at and depth == 0:
            parts.append(text[start : token.start()])
            start = token.end()
            if len(parts) == limit:
                return parts
        depth += (token[0] in opens) - (token[0] in closes)
    return [*parts, text[start:]]


def line_breaks(replaced: str) -> str:
    return "\n".join(line if line.startswith("#") else "" for line in replaced.split("\n"))


if __name__ == "__main__":
    try:
        sys.stdout.write(translate(sys.stdin.read()))
    except Untranslatable as error:
        sys.exit(f"the CUDA stand-in can't translate the source: {error}")
