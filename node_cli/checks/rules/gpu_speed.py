"""Whether a job is large enough for a GPU, by its sizes alone; and too-small-for-gpu, for one that is not.

The thresholds come from counting instructions and launches. No GPU has been timed.
"""

from dataclasses import dataclass

from node_cli.diagnostic import Code, Diagnostic

# Multiplications in one call. Below this, the torch engine's launches take longer than a CPU core would.
WORTH_LAUNCHES = 2_000_000
# One warp is some twenty times slower than a core, and a GPU's kernels take seconds to compile.
WORTH_A_KERNEL = 1024


@dataclass(frozen=True)
class JobSize:
    rows: int  # Trajectories, segments or data rows in one step.
    width: int  # Shared trained values and states.
    has_kernel: bool  # Whether the compiled kernel would solve it on this device.

    @property
    def suits_gpu(self) -> bool:
        return self.rows * self.width >= WORTH_LAUNCHES or (self.has_kernel and self.rows >= WORTH_A_KERNEL)

    def __str__(self) -> str:
        rows = f"{self.rows:,} {'row' if self.rows == 1 else 'rows'} at a time"
        return f"about {self.rows * self.width:,} multiplications by its weights and states ({rows})"


def too_small_for_gpu(
    size: JobSize, device: str, launches: float | None, batched: bool, command: str
) -> Diagnostic:
    """`launches` are those of one gradient, where the torch engine computes it. `command` runs on the CPU."""
    message = f"One call of the model is {size}. That is too little to keep {device} busy"
    if launches is not None:
        message += f", and a step takes about {float(f'{launches:.2g}'):,.0f} kernel launches or more"
    more = "a larger train.batch_size" if batched else "many more trajectories or a wider network"
    fix = f"Use device=cpu. A GPU needs {more}. The faster command is: {command}"
    message += ", so it will probably be slower than the CPU."
    return Diagnostic(Code.TOO_SMALL_FOR_GPU, message, fix, "advice", key="device")
