import sys

import click


@click.command("status")
@click.argument("output")
def command(output: str) -> None:
    """Show what is done in an output, and what failed and why.

    The exit status is 0 only if the last run finished.
    """
    from cubemap.runtime.status import last_run, status_text

    record = last_run(output)
    click.echo(status_text(record))
    sys.exit(record["state"] != "finished")
