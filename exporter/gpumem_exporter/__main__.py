"""The entry point.

Python exits with status 1 on a failed import, and from `check` that status means leftovers. So this
file imports nothing that a half-finished upgrade can break, and turns such a failure into status 2.
"""

import os
import sys


def main() -> int:
    try:
        from gpumem_exporter import cli
    except Exception as error:
        sys.excepthook(type(error), error, error.__traceback__)
        return 2
    return cli.main()


if __name__ == "__main__":
    # `python -m` puts the working directory first, where a user's json.py would hide the real one.
    if not sys.flags.safe_path and sys.path[0] != os.path.dirname(os.path.dirname(__file__)):
        del sys.path[0]
    sys.exit(main())
