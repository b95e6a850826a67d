"""What a sweep found, and the verdicts that its runs support."""

from dataclasses import KW_ONLY, dataclass

import pandas as pd

from nbkit.analysis.throughput.workloads import STEP_KINDS
from nbkit.core.errors import Finding, Level, counted, some

SETTING = ["device", "batch_size", "length"]
NOTICEABLE = 0.05  # a share of the time

_NEGLIGIBLE = 0.02


@dataclass(frozen=True)
class Throughput:
    """What measure_throughput found.

    Args:
        runs: A row for each setting, depth and repeat, with its `speed` in batches a second and the
            share of the time that it lost, `stall`.
        batches: A row for each timed step of those runs. In seconds, it says when the batch was `begun`
            and `made`, when the loop `asked` for it and `got` it, and when the step was `done`.
        step_ms: The length of the training step, in milliseconds.
        step_kind: What the step did.
        depths: The depths that were asked for. A sweep that was stopped may not have reached them all.
    """

    runs: pd.DataFrame
    batches: pd.DataFrame
    step_ms: float
    _: KW_ONLY
    step_kind: str = "wait"
    depths: tuple[int, ...] = ()

    def summary(self) -> pd.DataFrame:
        """By setting and depth: batches a second with no step, the stalled share, and a batch's wait."""
        if self.runs.empty:
            return pd.DataFrame()
        keys = [*SETTING, "depth"]
        runs = self.runs.groupby(keys, sort=False).agg(
            speed=("speed", "median"),
            speed_low=("speed", "min"),
            speed_high=("speed", "max"),
            stall=("stall", "median"),
            stall_low=("stall", "min"),
            stall_high=("stall", "max"),
        )
        waits = self.batches.eval("wait = 1000 * (got - asked)").groupby(keys)["wait"]
        return runs.assign(wait_ms=waits.median(), wait_ms_p99=waits.quantile(0.99))

    def verdict(self) -> str:
        """A line a setting: the share of time stalled, and the smallest depth that is enough."""
        if self.runs.empty:
            return "Stopped before any run had finished."
        return "\n".join(f"{verdict.where}: {verdict.text}" for verdict in verdicts(self))


def verdicts(result: Throughput) -> list[Finding]:
    """One for each setting that has had a run."""
    found = []
    if not result.runs.empty:
        for setting, runs in result.runs.groupby(SETTING, sort=False):
            level, text = _judge(result, runs)
            found.append(Finding(level, name_setting(*setting), text))
    return found


def name_setting(device: str, batch_size: int, length: int) -> str:
    """0 stands for a size that the loader does not take."""
    shape = "×".join(str(size) for size in (batch_size, length) if size)
    if length:
        return f"{shape} on {device}"
    if batch_size:
        return f"batches of {shape} on {device}"
    return device


def name_step(result: Throughput) -> str:
    """'A step of 10 ms that waits on a device, 50 steps a run', for a result that has runs."""
    steps = counted(len(result.batches) // len(result.runs), "step")
    return f"A step of {result.step_ms:g} ms that {STEP_KINDS[result.step_kind]}, {steps} a run"


def _judge(result: Throughput, runs: pd.DataFrame) -> tuple[Level, str]:
    medians = runs.groupby("depth")[["speed", "stall"]].median()
    fastest, stalls = medians["speed"].max(), medians["stall"].clip(lower=0)
    if not result.step_ms:
        return "info", f"up to {fastest:,.0f} batches a second. Give the step a length to learn about stalls."

    good_enough = max(_NEGLIGIBLE, stalls.min() + _NEGLIGIBLE / 2)
    depth = stalls.index[stalls <= good_enough][0]
    repeats = runs.loc[runs["depth"] == depth, "stall"].clip(lower=0)
    stall, low, high = stalls[depth], repeats.min(), repeats.max()
    spread = f"{low:.1%} to {high:.1%} over the repeats" if len(repeats) > 1 else "in one run"
    stalled = f"stalled {stall:.1%} of the time ({spread})"
    if depth and 0 in stalls.index:
        stalled += f", against {stalls[0]:.1%} with no prefetch"
    if stall <= NOTICEABLE:
        return "good", f"depth {depth} is enough. The loop is {stalled}."

    undecided = f"no verdict. With depth {depth}, the loop is {stalled}."
    unmeasured = [each for each in result.depths if each not in stalls.index]
    if unmeasured:
        return "info", f"{undecided} Not measured: depth {some(unmeasured)}."
    waits = f"the step will wait. At best, with depth {depth}, the loop is {stalled}."
    batch_ms = 1000 / fastest
    if batch_ms > result.step_ms:
        return (
            "error",
            f"{waits} A batch takes {batch_ms:.1f} ms, longer than the step, so no depth can hide it.",
        )
    if stalls.index.max() == 0:
        return "warning", f"{undecided} Prefetching was not tried."
    if high - low > stall:
        return "warning", f"{undecided} The repeats disagree, so the machine may be busy: measure again."
    cause = "The loader is fast enough alone, but comes in bursts or competes with the step for the CPU."
    return "error", f"{waits} {cause}"
