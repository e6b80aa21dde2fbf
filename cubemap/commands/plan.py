import click

from cubemap.commands import set_option, workers_option


@click.command("plan")
@click.argument("job", type=click.Path())
@set_option
@workers_option
def command(job: str, overrides: tuple[str, ...], workers: int | None) -> None:
    """Show a job's scenes, gaps, tiles, bytes and rough time, before any work."""
    from cubemap.job.load import load_job

    settings = load_job(job, overrides)
    from cubemap.query.plan import describe, plan_job
    from cubemap.stages.preflight import read_inputs

    click.echo(describe(plan_job(read_inputs(settings, to_read=False), workers)))
