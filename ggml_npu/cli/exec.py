import click

from ggml_npu import runtime
from ggml_npu.cli.shared.options import settings
from ggml_npu.host import program


@click.command("exec", context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
@settings()
def exec_(command: tuple[str, ...]) -> None:
    """Run your own ggml program on QNN.

    \b
    It must link ggml as a shared library:
      ggml-npu exec -- llama-cli -m model.gguf
    """
    runtime.start()  # a program whose plugin fails to start would carry on without it
    program.become(command)
