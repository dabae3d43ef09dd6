"""Reading and writing through Django's connection."""

from django.db import connection
from notes.models import Note


def notes(using="default"):
    return sorted(Note.objects.using(using).values_list("text", flat=True))


def jot(text, using="default"):
    Note.objects.using(using).create(text=text)


def send(statement):
    with connection.cursor() as cursor:
        cursor.execute(statement)
        return cursor.description and cursor.fetchone()[0]
