"""One compilation by NVRTC, from a JSON file to JSON on standard output.

It is a process of its own, since a call of NVRTC can be neither interrupted nor survived if it crashes.
"""

import base64
import json
import sys
from pathlib import Path
from typing import Any

from cuda.bindings import nvrtc


def _result(program: Any, kind: str) -> bytes:
    _, size = getattr(nvrtc, f"nvrtcGet{kind}Size")(program)
    content: bytes = b" " * size
    if size:
        getattr(nvrtc, f"nvrtcGet{kind}")(program, content)
    return content


def compiled(source: str, options: list[str]) -> dict[str, str]:
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
    log = _result(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
    if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        return {"log": f"{log}\nerror: {status.name}"}
    ptx, cubin = _result(program, "PTX").rstrip(b"\0"), _result(program, "CUBIN")
    return {"log": log, "ptx": ptx.decode(), "cubin": base64.b64encode(cubin).decode()}


if __name__ == "__main__":
    json.dump(compiled(**json.loads(Path(sys.argv[1]).read_text())), sys.stdout)
