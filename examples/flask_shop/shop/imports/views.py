from contextlib import suppress

from flask import Blueprint, abort, redirect, render_template, request, url_for

from durable import ExecutionBusy, NotRetryable

from shop.extensions import db, durable
from shop.imports.spreadsheet import ENCODINGS, BadFile, read_listings
from shop.imports.tasks import import_upload
from shop.models import Chunk, Upload

CHUNK_ROWS = 500

blueprint = Blueprint("imports", __name__)


@blueprint.get("/sellers/<string(maxlength=50):seller>/uploads")
def form(seller, error=None):
    return render_template(
        "upload.html", seller=seller, encodings=ENCODINGS, error=error, too_large=too_large()
    )


@blueprint.errorhandler(413)
def refuse_large_file(_):
    return form(request.view_args["seller"], too_large()), 413


@blueprint.errorhandler(ExecutionBusy)
def ask_for_patience(_):
    return "Some rows are still being saved. Go back, and try again in a moment.", 409


@blueprint.post("/sellers/<string(maxlength=50):seller>/uploads")
def receive(seller):
    if (encoding := request.form.get("encoding", "utf-8-sig")) not in ENCODINGS:
        abort(400, "Choose one of the form's encodings.")
    try:
        rows, problems = read_listings(request.files["file"].read(), encoding)
    except BadFile as error:
        return form(seller, error), 400
    db.session.add(upload := Upload(seller=seller, rows=len(rows), problems=problems))
    for first in range(0, len(rows), CHUNK_ROWS):
        db.session.add(Chunk(upload=upload, rows=rows[first : first + CHUNK_ROWS]))
    db.session.flush()
    if not problems:  # otherwise the seller chooses whether to import the rest
        start(upload)
    db.session.commit()
    return redirect(url_for(".page", upload_id=upload.id), 303)


@blueprint.get("/uploads/<uuid:upload_id>")
def page(upload_id):
    return render_template("progress.html", upload=db.get_or_404(Upload, upload_id))


@blueprint.get("/uploads/<uuid:upload_id>/problems")
def problems(upload_id):
    text = "\n".join(db.get_or_404(Upload, upload_id).problems)
    return text, {"Content-Type": "text/plain; charset=utf-8"}


@blueprint.get("/uploads/<uuid:upload_id>/progress")
def progress(upload_id):
    upload = db.get_or_404(Upload, upload_id)
    status = durable.get_execution(upload.execution_id).status if upload.execution_id else "held"
    db.session.refresh(upload)  # after the status, so that "completed" comes with the full count
    return {
        "status": status,
        "imported": upload.imported,
        "outdated": upload.outdated,
        "rows": upload.rows,
    }


@blueprint.post("/uploads/<uuid:upload_id>/start")
def start_anyway(upload_id):
    # Under this lock, a double click starts it only once.
    upload = db.session.get(Upload, upload_id, with_for_update=True) or abort(404)
    if upload.execution_id is None:
        start(upload)
    db.session.commit()
    return redirect(url_for(".page", upload_id=upload_id), 303)


@blueprint.post("/uploads/<uuid:upload_id>/cancel")
def cancel(upload_id):
    durable.cancel(execution_of(upload_id), reason="Cancelled by the seller")
    return redirect(url_for(".page", upload_id=upload_id), 303)


@blueprint.post("/uploads/<uuid:upload_id>/resume")
def resume(upload_id):
    with suppress(NotRetryable):  # it has been resumed already
        durable.retry(execution_of(upload_id))
    return redirect(url_for(".page", upload_id=upload_id), 303)


def start(upload):
    # With a group, workers take turns between sellers.
    seller = upload.seller
    upload.execution_id = durable.invoke(
        import_upload, upload.id, group=seller, meta={"seller": seller}, session=db.session
    ).id


def execution_of(upload_id):
    return db.get_or_404(Upload, upload_id).execution_id or abort(409, "It has not been started.")


def too_large():
    return f"The file must be under {request.max_content_length / 1e6:g} MB. Split it into parts."
