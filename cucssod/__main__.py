"""`python -m cucssod`, which is also how torchrun starts it."""

from cucssod.cli.app import app

if __name__ == "__main__":
    app(prog_name="cucssod")
