"""The file of figures: {"suites": {NAME: ...}} from `compare`, and {"costs": {NAME: ...}} from `costs`."""

import json
from collections.abc import Iterable
from pathlib import Path

OP_NAMES = {"bcast": "broadcast", "reduce_scatter": "reduce-scatter", "ddp": "DDP step"}
MODES = {"solve": ", after a stencil step", "skew": ", late ranks", "overlap": ", non-blocking"}


def load(path: Path) -> dict:
    return {"suites": {}, "costs": {}} | json.loads(path.read_text())


def merge(path: Path, section: str, name: str, entry: dict | list) -> None:
    """Replace one entry, and keep the rest of the file."""
    figures = load(path) if path.exists() else {}
    figures.setdefault(section, {})[name] = entry
    path.write_text(json.dumps(figures, indent=1) + "\n")


def best_peer(case: dict, tuned: bool) -> str | None:
    """The fastest of the stock peers, or of the tuned ones, whose names have a +."""
    times = case["times"]
    return min((name for name in times if name != "muster" and ("+" in name) == tuned), key=times.get, default=None)


def number(value: float) -> str:
    """Three digits, or all those before the point."""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def print_table(header: list[str], rows: Iterable[list]) -> None:
    """In Markdown, each row as soon as it is known."""
    print("|", " | ".join(header), "|\n" + "|---" * len(header) + "|")
    for row in rows:
        print("|", " | ".join(map(str, row)), "|", flush=True)
    print()


def ms(seconds: float) -> str:
    return number(seconds * 1e3)


def size_text(size: int) -> str:
    for unit, name in ((1 << 20, "MiB"), (1 << 10, "KiB")):
        if size >= unit:
            return f"{size / unit:g} {name}"
    return f"{size} B"


def case_text(case: dict) -> str:
    op = OP_NAMES.get(case["op"], case["op"])
    is_single = case["mode"] == "once" and not case["wire_limit"]
    work = ", a single call" if is_single else MODES.get(case["mode"], "")
    return f"{op} {size_text(case['size'])}{work}" if case["size"] else op


def setting_text(suite: dict) -> str:
    ranks = f"{suite['ranks_each']} rank{'s' * (suite['ranks_each'] > 1)}"
    if suite["hosts"] == 1:
        return f"one node of {ranks}"
    rate = suite["mbit"]
    links = f"{rate / 1000:g} Gbit/s" if rate >= 1000 else f"{rate} Mbit/s" if rate else "uncapped"
    flags, shape = suite["daemon_flags"], suite["shape"]
    notes = {
        "QUIC": "quic" in flags,
        "plaintext": "--plaintext" in flags,
        "no direct links": "never" in flags,
        "shallow queues": suite["queue"].endswith("kb"),
        f"{shape.get('RAILS')} links each": "RAILS" in shape,
        f"{shape.get('RACKS')} racks": "RACKS" in shape,
        f"{shape.get('UPLINK_DELAY_MS')} ms apart": "UPLINK_DELAY_MS" in shape,
        "Cubic": shape.get("CONGESTION") == "cubic",
    }
    nodes = f"{suite['hosts']} nodes" + f" of {ranks}" * (suite["ranks_each"] > 1)
    return ", ".join([nodes, links, *(note for note, holds in notes.items() if holds)])
