"""Django's tasks framework, which before Django 6 is a package apart."""

import django

if django.VERSION >= (6, 0):
    from django.tasks import exceptions, signals, task, task_backends
else:
    from django_tasks import exceptions, signals, task, task_backends

__all__ = ["exceptions", "signals", "task", "task_backends"]
