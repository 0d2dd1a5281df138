import click

from ggml_npu import runtime


@click.command("plugin-path")
def plugin_path() -> None:
    """Print the plugin's path, for GGML_BACKEND_PATH."""
    click.echo(runtime.plugin_path())
