"""`gpumem-exporter assets`: write out the rules and dashboards that the package carries."""

from argparse import Namespace

from gpumem_exporter.model.errors import UsageError
from gpumem_exporter.plumbing.packaged import ASSETS

_PATTERNS = ("alerts/*.rules.yaml", "alerts/alertmanager/*", "dashboards/*.json")


def run(options: Namespace) -> int:
    copies = {
        options.folder / file.relative_to(ASSETS): file.read_bytes()
        for pattern in _PATTERNS
        for file in sorted(ASSETS.glob(pattern))
    }
    try:
        for target, content in copies.items():
            if target.exists() and target.read_bytes() != content:
                raise UsageError(
                    f"{target} exists and differs; nothing was written. Move it first."
                )
        for target, content in copies.items():
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(content)
            print(target)
    except OSError as error:
        raise UsageError(f"{error.filename}: {error.strerror}") from error
    return 0
