import threading

from durable.integrations.django import app
from notes.framework import task
from notes.models import Note


@app.task
def jot(ctx, text):
    ctx.transaction("write", lambda _: Note.objects.create(text=text).pk)


@task(priority=5)
def add(a, b=0):
    Note.objects.create(text=f"added {a}")
    return (a + b,)


@task
def divide(a, b):
    return a / b


@task(backend="patient", takes_context=True)
def third_time_lucky(context):
    assert context.attempt == 3
    return context.task_result.id


@task
async def echo(text):
    return text


@task
async def locate(text):
    await Note.objects.acreate(text=text)
    return threading.current_thread().name
