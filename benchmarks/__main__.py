import argparse
import importlib
from pathlib import Path

from benchmarks.measure import Bench, describe_machine

# Each module has a `PARTS`. One is imported only when it runs: a torch loaded here would share its pages with the
# commands whose memory is measured.
DEFAULT_PARTS = {
    **dict.fromkeys(("peers", "stored", "layouts", "archive", "table", "growth", "startup"), "speed"),
    "compressed": "compressed",
    "loader": "loader",
    **dict.fromkeys(("report", "device"), "stages"),
}
MODULE_OF_PART = {
    **DEFAULT_PARTS,
    **dict.fromkeys(("listings", "speakers", "dump", "rows", "unchanged"), "scale"),
    "digests": "stages",
    "gpu": "speed",
    "encoders": "encoders",
    "kmeans": "kmeans",
    **dict.fromkeys(("balance", "loader_setup"), "loader"),
    "sampling": "sampling",
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Prints Markdown tables.")
    parser.add_argument(
        "parts", nargs="*", help=f"of {', '.join(MODULE_OF_PART)}; by default {', '.join(DEFAULT_PARTS)}"
    )
    parser.add_argument("--data", type=Path, default=Path("benchmarks/data"), help="needs 12 GB for 20 hours")
    parser.add_argument("--hours", type=float, default=20)
    parser.add_argument("--repeats", type=int, default=3, help="the fastest run counts")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu", help="for featstats_pl")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(MODULE_OF_PART):
        parser.error(f"unknown parts: {', '.join(unknown)}")
    bench = Bench(arguments.data.absolute(), arguments.hours, arguments.repeats, arguments.device)
    print(describe_machine(bench), flush=True)
    for name in arguments.parts or DEFAULT_PARTS:
        print(f"\n## {name}\n", flush=True)
        importlib.import_module(f"benchmarks.{MODULE_OF_PART[name]}").PARTS[name](bench)


main()
