from django.db import models


class Note(models.Model):
    text = models.TextField(primary_key=True)
    details = models.JSONField(default=dict)
    about = models.ForeignKey("self", models.CASCADE, null=True)


def tenants():
    return Note.objects.values_list("text", flat=True)
