import io
import re
from unittest.mock import Mock

import pytest

from durable import ExecutionBusy

from shop.extensions import db, durable
from shop.imports.prices import cents
from shop.imports.spreadsheet import BadFile, read_listings
from shop.models import Listing

CLEAN = "sku,name,price\ntea,Thé vert,4.50\nurn,Urn,1234.00\n"
TEA = {"sku": "tea", "name": "Thé vert", "cents": 450}
URN = {"sku": "urn", "name": "Urn", "cents": 123_400}


def send(app, text, seller="acme"):
    form = {"file": (io.BytesIO(text.encode()), "prices.csv")}
    return app.test_client().post(f"/sellers/{seller}/uploads", data=form)


def upload(app, seller, rows, price="4,50"):
    text = "sku;name;price\n" + "".join(f"s{n};Item {n};{price}\n" for n in range(rows))
    return send(app, text, seller)


def click_twice(app, started, button):
    for _ in range(2):
        assert app.test_client().post(f"{started.location}/{button}").status_code == 303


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

    click_twice(app, big, "resume")
    durable_drain(skip_ahead=True)
    assert progress(app, big) == ("completed", 12)


def test_a_failed_import_can_be_resumed(app, durable_drain, monkeypatch):
    with monkeypatch.context() as broken:
        broken.setattr("shop.imports.tasks.save_chunk", lambda session, chunk_id: 1 / 0)
        started = upload(app, "acme", 2)
        durable_drain(skip_ahead=True)
    assert progress(app, started) == ("failed", 0)

    with monkeypatch.context() as busy:  # as it is while another chunk is still stopping
        busy.setattr(durable, "retry", Mock(side_effect=ExecutionBusy("busy")))
        assert "try again" in app.test_client().post(f"{started.location}/resume").text
    click_twice(app, started, "resume")
    durable_drain(skip_ahead=True)
    assert (progress(app, started), listings(app)) == (("completed", 2), [("acme", 450, 2)])


def test_the_newer_file_wins_whichever_finishes_last(app, durable_drain):
    older = upload(app, "acme", 3, "4.50")
    click_twice(app, older, "cancel")
    for rows, price in ((2, "5"), (1, "6")):
        upload(app, "acme", rows, price)
        durable_drain()
    click_twice(app, older, "resume")
    durable_drain()

    assert listings(app) == [("acme", 450, 1), ("acme", 500, 1), ("acme", 600, 1)]
    assert app.test_client().get(f"{older.location}/progress").json["outdated"] == 2


def test_good_rows_among_bad_ones_wait_for_the_sellers_word(app, durable_drain):
    held = send(app, CLEAN + "".join(f"s{n},Item,<b>\n" for n in range(101)))
    assert (progress(app, held), durable.list_executions()) == (("held", 0), [])
    assert app.test_client().get(held.location).text.count("&lt;b&gt;&#34; is not a price") == 100
    problems = app.test_client().get(f"{held.location}/problems")
    assert (problems.mimetype, len(problems.text.splitlines())) == ("text/plain", 101)

    click_twice(app, held, "start")
    durable_drain()
    assert len(durable.list_executions(task="import_upload")) == 1
    assert listings(app) == [("acme", 450, 1), ("acme", 123_400, 1)]


def test_a_file_that_is_refused_starts_nothing(app):
    empty, large = send(app, ""), send(app, "x" * 20_000_000)

    assert (empty.status_code, large.status_code, durable.list_executions()) == (400, 413, [])
    assert "must be under 20 MB. Split it into parts. Nothing was imported." in large.text


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (CLEAN, "cp1252"),
        (CLEAN.replace("\n", "\r\n"), "utf-8-sig"),
        (CLEAN.replace(",", "\t"), "utf-16"),
        (CLEAN + "tea,Thé\tvert,$4.5,,\n", "utf-8-sig"),
        ("Prices\n\n Price ;SKU; Name;\n4,5;tea;Thé vert;\n;;;\n1.234,00;urn;Urn", "cp1252"),
        ('sku, name, price\rtea, "Thé vert" , "4,50"\rurn, Urn, "1,234.00"\r', "cp1252"),
        (
            'sku,name,Price ($),note\ntea,Thé vert,4.5,"a\nb"\nname,sku,price\nUrn,urn,1234',
            "cp1252",
        ),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(text, encoding):
    assert read_listings(text.encode(encoding), encoding) == ([TEA, URN], [])


def test_a_price_reads_the_same_however_it_was_written():
    for right, prices in {
        450: ["$4.50", "$ 4.5", "4,50 $", "USD 4.50", "4.50E+00", "4.5000", "4.4999999999999991"],
        50: [".50", "0.500", "5,00E-01"],
        123_400: ["$1,234.00", "1 234", "1'234.-", "1234.000", "1.23400E+03"],
        123_456_700: ["1,234,567", "1.234.567,00"],
    }.items():
        assert {price: cents(price) for price in prices} == dict.fromkeys(prices, right)


def test_each_unclear_row_is_named_and_the_rest_are_kept():
    messages = {
        "a,Pot,1.234": 'the mark in "1.234" may be for thousands or decimals',
        "b,Pot,4,50": "it has more cells than the header",
        "c,Pot,-4": '"-4" is not a price',
        "d,Pot,#DIV/0!": '"#DIV/0!" is not a price',
        "e,Pot,99999999": 'the price "99999999" must be under ten million',
        "f,Pot,€4.50": 'the price "€4.50" must be in US dollars',
        "g,Pot,1.30E+01": 'the price "1.30E+01" may have been rounded',
        "h,Pot,0.125": 'the price "0.125" has a fraction of a cent',
        "i,,4": "the name is missing",
        "i,Pot,5": 'sku "i" is in row 12 too',
        "j,Pot,4": 'sku "j" is in row 15 too',
        "j,Pot,5": 'sku "j" is in row 14 too',
        'k,"Pot,4\nl,Cup",5': "the name must be one line",
        "5.01235E+12,Pot,4": "a spreadsheet has rounded the sku",
        "z,Jug,0.00": 'the price "0.00" must be more than zero',
    }
    good, problems = read_listings((CLEAN + "\n".join(messages)).encode())

    assert good == [TEA, URN]
    for number, (problem, message) in enumerate(zip(problems, messages.values(), strict=True), 4):
        assert problem.startswith(f"Row {number}: {message}")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (CLEAN.encode("cp1252"), 'Row 2 is not in the encoding "UTF-8". Choose'),
        (b"PK\x03\x04\x14\x00", "The file is a workbook"),
        (b"sku,name,price\n", "no rows below its header"),
        (b'sku,name,price,note\na,Pot,4,"new\nb,Cup,5,\n', "Row 2: a quotation mark is opened"),
    ],
)
def test_a_file_that_cannot_be_read_is_refused_with_the_cause(data, message):
    with pytest.raises(BadFile, match=re.escape(message)):
        read_listings(data)


def test_a_file_that_says_that_it_is_utf_16_needs_no_choice():
    assert read_listings(CLEAN.encode("utf-16")) == read_listings(CLEAN.encode())
