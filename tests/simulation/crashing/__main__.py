"""Stops each flow before and after every provider call and commit; recovers; audits."""

import argparse
import sys
from collections import Counter

import uvloop

from paidup.devtools.servers.local import LocalServers
from tests.simulation.crashing.flows import FLOWS
from tests.simulation.crashing.trial import points_of, stop_and_recover
from tests.simulation.crashing.tripwire import AFTER, BEFORE, COMMIT, READ, WRITE
from tests.support.standalone import forget_own_variables, silence_logs


async def try_every_point(name, servers, only_list):
    """Returns how many stops were made, and how many ended badly."""
    points = await points_of(FLOWS[name], servers)
    kinds = Counter(point.kind for point in points)
    print(f"{name}: {kinds[COMMIT]} commits, {kinds[READ]} reads and {kinds[WRITE]} writes", flush=True)
    if only_list:
        print(*(f"  {point}" for point in points), sep="\n")
        return Counter()
    tally = Counter()
    for point in points:
        for side in (BEFORE, AFTER):
            tally["stops"] += 1
            try:
                await stop_and_recover(FLOWS[name], servers, side, point)
            except AssertionError as failure:
                tally["failures"] += 1
                print(f"  FAILED {side} {point}: {failure}", flush=True)
    return tally


def main():
    parser = argparse.ArgumentParser(prog="scripts/crash-points", description=__doc__)
    parser.add_argument("flows", nargs="*", metavar="FLOW", help=f"of {', '.join(FLOWS)}; all by default")
    parser.add_argument("--list", action="store_true", help="only show the points")
    options = parser.parse_args()
    if unknown := [name for name in options.flows if name not in FLOWS]:
        parser.error(f"there is no flow {unknown[0]}; choose from {', '.join(FLOWS)}")
    forget_own_variables()
    silence_logs()
    with LocalServers() as servers:
        tallies = [
            uvloop.run(try_every_point(name, servers, options.list)) for name in options.flows or FLOWS
        ]
    total = sum(tallies, Counter())
    if not options.list:
        print(f"{total['stops']} stops, of which {total['failures']} failed.")
    return 1 if total["failures"] else 0


if __name__ == "__main__":
    sys.exit(main())
