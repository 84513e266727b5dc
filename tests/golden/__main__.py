"""`make certify`. Arguments name the only cases to run; `--all` runs every case, whatever has changed."""

import sys

from mdsdi.util.errors import friendly_exit
from tests.golden.certifying import certify
from tests.golden.compare import all_cases

if __name__ == "__main__":
    with friendly_exit():
        certify(all_cases() if sys.argv[1:] == ["--all"] else sys.argv[1:])
