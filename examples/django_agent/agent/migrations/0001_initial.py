from django.db import migrations, models


class Migration(migrations.Migration):
    initial = True

    operations = [
        migrations.CreateModel(
            name="Order",
            fields=[
                ("id", models.BigAutoField(primary_key=True, serialize=False)),
                ("cents", models.PositiveIntegerField()),
                ("refund", models.TextField(default="none")),
                ("turn_id", models.UUIDField(db_index=True, editable=False, null=True)),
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
