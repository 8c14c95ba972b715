import argparse
from pathlib import Path

from benchmarks import sampling, scale, speed
from benchmarks.measure import Bench, describe_machine

PARTS = {**speed.PARTS, **scale.PARTS, "sampling": sampling.simulate}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Prints Markdown tables.")
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}; by default {', '.join(speed.PARTS)}")
    parser.add_argument("--data", type=Path, default=Path("benchmarks/data"), help="needs 12 GB for 20 hours")
    parser.add_argument("--hours", type=float, default=20)
    parser.add_argument("--repeats", type=int, default=3, help="the fastest run counts")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu", help="for featstats_pl; peers use the CPU")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"unknown parts: {', '.join(unknown)}")
    bench = Bench(arguments.data.absolute(), arguments.hours, arguments.repeats, arguments.device)
    print(describe_machine(bench), flush=True)
    for name in arguments.parts or speed.PARTS:
        print(f"\n## {name}\n", flush=True)
        PARTS[name](bench)


main()
