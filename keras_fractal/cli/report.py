"""A run's scores as a table."""

from typing import Any


def print_scores(report: dict[str, Any]) -> None:
    """Prints the accuracy and the cost of each network."""
    if not report["examples"]:
        print("No images were held out, so there is no score.")
        return
    rows = [(f"column {k}", value, report["column_multiply_adds"][k]) for k, value in report["columns"].items()]
    rows.append(("full network", report["accuracy"], report["multiply_adds"]))
    if anytime := report.get("anytime"):
        rows.append(("anytime", anytime["accuracy"], anytime["multiply_adds"]))
    title = f"{report['examples']:,} images ({report['split']})"
    print(f"{title:<28}{'accuracy':>9}{'multiply-adds':>16}")
    for name, accuracy, multiply_adds in rows:
        print(f"{name:<28}{accuracy:>9.2%}{multiply_adds:>16,}")
    if clean := report.get("without_copies"):
        rest = (
            f"On the other {clean['examples']:,}, the full network gets {clean['accuracy']:.2%}."
            if clean["examples"]
            else "So this score says nothing of new images."
        )
        print(f"{report['copies']:,} of these images repeat a training image or its group. {rest}")
