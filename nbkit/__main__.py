"""`python -m nbkit`, which is also how torchrun starts it."""

from nbkit.cli import main

raise SystemExit(main())
