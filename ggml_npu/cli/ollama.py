from pathlib import Path

import click

from ggml_npu.cli.shared.models import UserPath

_folder_option = click.option(
    "--folder",
    type=UserPath(),
    metavar="DIR",
    help="Ollama's lib/ollama, if ollama is not on PATH.",
)


@click.group()
def ollama() -> None:
    """Add the plugin to Ollama, or take it out."""


@ollama.command()
@_folder_option
def install(folder: Path | None) -> None:
    """Place the plugin where Ollama looks for backends."""
    from ggml_npu.host import ollama  # slow to import

    made = ollama.install(folder or ollama.find_libraries())
    click.echo(f"The plugin is in {made}. Restart Ollama, and repeat this after you update it.")
    if private := ollama.private_folder():
        click.echo(
            f"ggml-npu: warning: other users cannot enter {private}, which holds files that the "
            "plugin needs. If Ollama runs as a service, install ggml-npu where its user can read "
            "it, such as in /opt.",
            err=True,
        )


@ollama.command()
@_folder_option
def remove(folder: Path | None) -> None:
    """Undo "install"."""
    from ggml_npu.host import ollama

    libraries = folder or ollama.find_libraries()
    if removed := ollama.remove(libraries):
        click.echo(f"Removed the plugin from {removed}. Restart Ollama.")
    else:
        click.echo(f"The plugin is not in {libraries}.")
