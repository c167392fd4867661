"""`python -m ratioflax`."""

from ratioflax.cli import main

main()
