"""Does several runs of harness.train in one process, given their flags as JSON."""

import json
import sys

import harness

if __name__ == "__main__":
    for flags in json.loads(sys.argv[1]):
        harness.run("train", flags)
