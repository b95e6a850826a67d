"""Can the mixing law's advice be acted on?

    python -m benchmarks.mixing_law [PART ...] [--regmix FOLDER] [--runs FOLDER]

    ranking, intervals, time   on RegMix's public runs
    best, calibrate            on tiny transformers, which take about fifteen minutes of one core to train
    simulated                  calibration to made-up larger models, beside simpler methods

It ends with each claim and whether it held.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from benchmarks import law_advice, law_regmix, law_simulated

ON_REGMIX = {
    "ranking": law_regmix.ranking,
    "intervals": law_regmix.intervals,
    "time": law_regmix.fit_time,
    "simulated": law_simulated.calibration,
}
ON_OUR_RUNS = {"best": law_advice.best, "calibrate": law_advice.calibration}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help="by default, all")
    parser.add_argument("--regmix", type=Path, help="its four *_1m.csv files; $NBKIT_REAL_DATA/regmix")
    parser.add_argument("--runs", type=Path, help="where to keep the trained runs, for the next time")
    args = parser.parse_args()
    parts, real_data = ON_REGMIX | ON_OUR_RUNS, os.environ.get("NBKIT_REAL_DATA")
    chosen = args.parts or list(parts)
    if not set(chosen) <= set(parts):
        parser.error(f"the parts are {', '.join(parts)}")
    if not real_data and not (args.regmix and set(chosen) <= set(ON_REGMIX)):
        parser.error("set NBKIT_REAL_DATA, or give --regmix and only the parts that use it")
    claims = {}
    with tempfile.TemporaryDirectory() as scratch:
        regmix, runs = args.regmix or Path(real_data) / "regmix", args.runs or Path(scratch)
        runs.mkdir(parents=True, exist_ok=True)
        for name in chosen:
            claims |= parts[name](regmix if name in ON_REGMIX else runs)
            print(flush=True)
    for claim, held in claims.items():
        print("held:  " if held else "FAILED:", claim)
    return int(not all(claims.values()))


if __name__ == "__main__":
    sys.exit(main())
