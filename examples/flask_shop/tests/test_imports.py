import io
import re

import pytest

from shop.extensions import db, durable
from shop.imports.spreadsheet import BadFile, read_listings
from shop.models import Listing

CLEAN = "sku,name,price\ntea,Thé vert,4.50\nurn,Urn,1234.00\n"


def upload(app, seller, rows, price="4,50"):
    text = "sku;name;price\n" + "".join(f"s{n};Item {n};{price}\n" for n in range(rows))
    form = {"file": (io.BytesIO(text.encode()), "prices.csv")}
    return app.test_client().post(f"/sellers/{seller}/uploads", data=form)


def progress(app, started):
    found = app.test_client().get(f"{started.location}/progress").json
    return found["status"], found["imported"]


def listings(app):
    with app.app_context():
        counts = db.select(Listing.seller, Listing.cents, db.func.count())
        return sorted(db.session.execute(counts.group_by(Listing.seller, Listing.cents)))


def test_20000_rows_are_imported_once_each(app, durable_drain):
    started = upload(app, "acme", 20_000)
    durable_drain(crash_after="save")
    assert progress(app, started) == ("waiting", 5 * 500)  # five chunks at a time

    durable_drain(skip_ahead="1m")
    assert progress(app, started) == ("completed", 20_000)
    assert listings(app) == [("acme", 450, 20_000)]


def test_a_sellers_limit_holds_up_no_other_and_a_cancel_stops_the_rest(
    app, durable_drain, monkeypatch
):
    monkeypatch.setattr("shop.imports.views.CHUNK_ROWS", 1)
    monkeypatch.setattr("shop.imports.tasks.listing_writes", durable.limit("slow", rate=(3, "1h")))
    big, small = upload(app, "acme", 12), upload(app, "bolt", 2)
    durable_drain()
    assert (progress(app, big), progress(app, small)) == (("waiting", 3), ("completed", 2))

    app.test_client().post(f"{big.location}/cancel")
    durable_drain(skip_ahead="1d")
    assert progress(app, big) == ("cancelled", 3)
    assert listings(app) == [("acme", 450, 3), ("bolt", 450, 2)]

    durable.retry(durable.list_executions(task="import_upload", status="cancelled")[0])
    durable_drain(skip_ahead=True)
    assert progress(app, big) == ("completed", 12)


def test_a_bad_file_starts_nothing_and_a_second_file_changes_prices(app, durable_drain):
    refused = upload(app, "acme", 2, price="<b>")
    assert (refused.status_code, durable.list_executions()) == (400, [])
    assert "Row 2: &#34;&lt;b&gt;&#34; is not a price" in refused.text

    for rows, price in ((2, "4.50"), (1, "5")):
        upload(app, "acme", rows, price)
        durable_drain()
    assert listings(app) == [("acme", 450, 1), ("acme", 500, 1)]


@pytest.mark.parametrize(
    ("data", "encoding"),
    [
        (CLEAN.encode(), ""),
        (CLEAN.replace("\n", "\r\n").encode("utf-8-sig"), ""),
        (CLEAN.replace(",", "\t").encode("utf-16"), ""),
        (CLEAN.encode("cp1252"), "cp1252"),
        ("Prices\n\n Price ;SKU; Name;\n4,5;tea;Thé vert;\n;;;\n1.234,00;urn;Urn".encode(), ""),
        ('sku, name, price\rtea, "Thé vert", "4,50"\rurn, Urn, "1,234.00"\r'.encode(), ""),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(data, encoding):
    assert read_listings(data, encoding) == [
        {"sku": "tea", "name": "Thé vert", "cents": 450},
        {"sku": "urn", "name": "Urn", "cents": 123_400},
    ]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("pot,Pot,1.234", 'Row 4: the mark in "1.234" may be for thousands or decimals'),
        ("pot,Pot,4,50", "Row 4: it has more cells than the header"),
        ("pot,Pot,-4", 'Row 4: "-4" is not a price'),
        ("pot,Pot,99999999", "must be under ten million"),
        ("pot,,4", "Row 4: the name is missing"),
        ("tea,Tea,4", 'Row 4: sku "tea" is in row 2 too'),
        ('pot,"Pot,4\ncup,Cup",5', "Row 4: the name must be one line"),
        ("pot,Caf\udce9,4", "Row 4 is not Unicode text. Choose the encoding"),
    ],
)
def test_what_is_unclear_is_refused_with_its_row(row, message):
    with pytest.raises(BadFile, match=re.escape(message)):
        read_listings((CLEAN + row).encode(errors="surrogateescape"))
