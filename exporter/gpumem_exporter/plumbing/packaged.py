"""Where the package keeps alerts/, dashboards/ and docs/."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parents[1]
# An editable install has them in the checkout.
ASSETS = _PACKAGE / "assets" if (_PACKAGE / "assets").is_dir() else _PACKAGE.parents[1]
