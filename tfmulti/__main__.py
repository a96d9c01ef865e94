"""`python -m tfmulti`, the same as the `tfmulti` command."""

from tfmulti.cli.main import main

if __name__ == "__main__":
    main()
