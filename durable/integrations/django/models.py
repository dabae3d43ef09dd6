"""One model with no table. It carries the dashboard's permissions, and its link in the admin.

Django also sends its migration signals only to apps that have this module.
"""

from typing import Any, ClassVar

from django.db import models


class _NoRows(models.Manager[Any]):
    def get_queryset(self) -> models.QuerySet[Any]:
        return super().get_queryset().none()  # `dumpdata` reads unmanaged models too


class Dashboard(models.Model):
    id = models.AutoField(primary_key=True)
    objects: ClassVar[_NoRows] = _NoRows()

    class Meta:
        managed = False
        verbose_name_plural = "dashboard"
        default_permissions = ()
        permissions = (
            ("view_dashboard", "Can view the dashboard"),
            ("act_on_dashboard", "Can cancel, retry, pause and send events in the dashboard"),
        )
