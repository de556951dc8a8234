"""`python -m mltgan`, which is also how torchrun starts the command line."""

from mltgan.cli import main

if __name__ == "__main__":
    main(prog_name="mltgan")
