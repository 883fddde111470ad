import sys

from gpumem_exporter.cli import main

sys.exit(main())
