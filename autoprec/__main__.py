"""`python -m autoprec`, which is also how `accelerate launch -m` and `torchrun -m` start it."""

import sys

from autoprec.tools.cli import main

if __name__ == "__main__":
    sys.exit(main())
