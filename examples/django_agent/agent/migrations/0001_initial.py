from django.db import migrations, models


class Migration(migrations.Migration):
    initial = True

    dependencies = []

    operations = [
        migrations.CreateModel(
            name="Order",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("cents", models.PositiveIntegerField()),
                ("refund", models.TextField(default="none")),
            ],
        ),
        migrations.CreateModel(
            name="Payout",
            fields=[
                ("id", models.TextField(primary_key=True, serialize=False)),
                ("cents", models.PositiveIntegerField()),
            ],
        ),
    ]
