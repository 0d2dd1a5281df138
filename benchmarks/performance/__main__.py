import tempfile
from pathlib import Path

import click

from benchmarks.performance.page import write_table
from benchmarks.performance.sections import SECTIONS


@click.command()
@click.argument("sections", nargs=-1, type=click.Choice(list(SECTIONS)))
def main(sections: tuple[str, ...]) -> None:
    """Measure every section, or only these, and put their tables in docs/performance.md.

    All of them take about an hour of processor time, and the timings need a quiet machine.
    """
    for name in sections or SECTIONS:
        click.echo(f"Measuring {name}", err=True)
        with tempfile.TemporaryDirectory() as folder:
            click.echo(write_table(name, SECTIONS[name](Path(folder))))


if __name__ == "__main__":
    main()
