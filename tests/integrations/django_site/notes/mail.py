"""Nothing imports this module at start-up."""

from notes.framework import task


@task(queue_name="mail")
def send(to):
    return f"sent to {to}"
