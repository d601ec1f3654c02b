"""Removes each guard in turn, and shows the check that notices."""

import argparse
import sys

from tests.simulation.guards.checks import CouldNotRun, failures_of, judge
from tests.simulation.guards.guards import GUARDS
from tests.simulation.guards.removals import REMOVALS


def try_each(removals):
    """Returns how many did not go as they have to."""
    if failures := failures_of(sorted({removal.check for removal in removals})):
        raise CouldNotRun(f"a check fails with every guard in place: {failures[0]}")
    print("With every guard in place, the checks pass.", flush=True)
    surprises = 0
    for removal in removals:
        is_right, outcome = judge(removal, failures_of([removal.check], removal.guards))
        surprises += not is_right
        print(
            f"Without {' and '.join(removal.guards)}",
            f"  {removal.check}",
            f"  {outcome}",
            sep="\n",
            flush=True,
        )
    return surprises


def main():
    parser = argparse.ArgumentParser(prog="scripts/remove-guards", description=__doc__)
    parser.add_argument("guards", nargs="*", metavar="GUARD", help=f"of {', '.join(GUARDS)}; all by default")
    names = parser.parse_args().guards or GUARDS
    if unknown := [name for name in names if name not in GUARDS]:
        parser.error(f"there is no guard {unknown[0]}; choose from {', '.join(GUARDS)}")
    removals = [removal for removal in REMOVALS if any(name in names for name in removal.guards)]
    try:
        surprises = try_each(removals)
    except CouldNotRun as error:
        print(f"remove-guards: {error}", file=sys.stderr)
        return 2
    print(f"{len(removals)} removals, of which {surprises} did not go as they have to.")
    return 1 if surprises else 0


if __name__ == "__main__":
    sys.exit(main())
