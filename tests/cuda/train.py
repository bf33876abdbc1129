"""`node-train ARGS` on the CUDA kernel with no GPU: CUDA is rehearsed, and NVRTC's PTX is emulated."""

import os
import sys
from unittest.mock import patch

from node_cli.cli import train
from node_cli.runner.build import auto_device
from tests.cuda.stand_in import Device, standing_in, why_unavailable

EMULATOR_FAULT = 70


class Aborting(Device):
    def fault(self, error):
        """The run would otherwise go on with the torch engine."""
        print(f"The emulator stopped: {type(error).__name__}: {error}", file=sys.stderr, flush=True)
        os._exit(EMULATOR_FAULT)


def main(arguments, device):
    if reason := why_unavailable():
        sys.exit(f"CUDA cannot be emulated here: {reason}.")
    print("The GPU is emulated: the native engine runs its CUDA kernels' PTX on the CPU.", flush=True)
    chosen = any(each.partition("=")[0] in ("device", "device.name") for each in arguments)
    with standing_in(device), patch.object(auto_device, "device_name", lambda _: "cuda"):
        return train.main([*arguments, *["device=cuda"] * (not chosen), "device.rehearse=true"])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:], Aborting()))
