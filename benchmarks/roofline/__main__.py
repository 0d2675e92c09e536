"""Estimates the native engine's decode rate and the learner's utilisation on an H100. It needs no GPU."""

import argparse
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from benchmarks.gpu_check.models import QWEN, save_description
from benchmarks.roofline import prices
from benchmarks.roofline.prices import Timeline


def print_kernels(timeline: Timeline, by_name: bool) -> None:
    rows = defaultdict[str, list[float]](lambda: [0, 0])
    for key, seconds in timeline.bill.seconds.items():
        row = rows[": ".join(key) if by_name else key[0]]
        row[:] = row[0] + seconds, row[1] + timeline.bill.counts[key]
    rows["idle, waiting for the host"] = [timeline.seconds - sum(timeline.bill.seconds.values()), 0]
    print("\n| Kind of kernel | Kernels | Milliseconds | Share |\n| --- | --- | --- | --- |")
    for kind, (seconds, count) in sorted(rows.items(), key=lambda row: row[1], reverse=True):
        if (share := seconds / timeline.seconds) >= 0.001:
            print(f"| {kind} | {count:,} | {1e3 * seconds:,.0f} | {share:.1%} |")
    print(flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--checkout", type=Path, help="price the product in this folder, such as an older one"
    )
    parser.add_argument("--model", choices=QWEN, help="only this shape")
    parser.add_argument("--only", choices=["decode", "update"])
    parser.add_argument("--by-name", action="store_true", help="a row for each operation")
    arguments = parser.parse_args()
    if arguments.checkout:
        if not (arguments.checkout / "rlhf/__init__.py").is_file():
            parser.error(f"{arguments.checkout} is not a checkout of rlhf.")
        sys.path.insert(0, str(arguments.checkout))
    # Only now is it known which rlhf these import.
    from benchmarks.roofline import product
    from benchmarks.workload import Workload

    workload = Workload()
    print(f"An estimate for an H100, not a measurement, at default settings, on {workload}.\n")
    for name in [arguments.model] if arguments.model else QWEN:
        with tempfile.TemporaryDirectory() as folder:
            model = save_description(Path(folder), QWEN[name])
            if arguments.only != "decode":
                update = product.estimate_update(model, workload)
                print(
                    f"{name} update: an estimated utilisation of {update.rate / prices.RATED_FLOPS:.1%} "
                    f"({update.timeline.seconds:.2f} s, {update.timeline.waits:,} host waits, "
                    f"a peak of {update.peak_bytes / 2**30:.0f} GiB)\n"
                    f"That leaves out the learner's own bookkeeping in Python. It took this processor "
                    f"{update.bookkeeping_seconds:.2f} s, with which utilisation would be at least "
                    f"{update.rate_with_bookkeeping / prices.RATED_FLOPS:.1%}."
                )
                print_kernels(update.timeline, arguments.by_name)
            if arguments.only != "update":
                decoding = product.estimate_decoding(model, workload)
                timeline = decoding.timeline
                print(
                    f"{name} decoding: an estimated {decoding.rate:,.0f} tokens a second "
                    f"({timeline.seconds:.2f} s, {timeline.waits:,} host waits, {timeline.replays:,} replays "
                    f"of graphs, {timeline.captures} captures)\n"
                    f"That leaves out the engine's own bookkeeping in Python. It took this processor "
                    f"{decoding.bookkeeping_seconds:.2f} s, with which the rate would be at least "
                    f"{decoding.rate_with_bookkeeping:,.0f}."
                )
                print_kernels(timeline, arguments.by_name)


if __name__ == "__main__":
    main()
