from flask import Blueprint, abort, redirect, render_template, request, url_for

from shop.extensions import db, durable
from shop.imports.spreadsheet import ENCODINGS, BadFile, read_listings
from shop.imports.tasks import import_upload
from shop.models import Chunk, Upload

CHUNK_ROWS = 500

blueprint = Blueprint("imports", __name__)


@blueprint.get("/sellers/<string(maxlength=50):seller>/uploads")
def form(seller, error=None):
    return render_template("upload.html", seller=seller, encodings=ENCODINGS, error=error)


@blueprint.post("/sellers/<string(maxlength=50):seller>/uploads")
def start(seller):
    if (encoding := request.form.get("encoding", "")) not in ENCODINGS:
        abort(400, "Choose one of the form's encodings.")
    try:
        rows = read_listings(request.files["file"].read(), encoding)
    except BadFile as error:
        return form(seller, error), 400
    db.session.add(upload := Upload(seller=seller, rows=len(rows)))
    for first in range(0, len(rows), CHUNK_ROWS):
        db.session.add(Chunk(upload=upload, rows=rows[first : first + CHUNK_ROWS]))
    db.session.flush()
    # With a group, workers take turns between sellers.
    upload.execution_id = durable.invoke(
        import_upload, upload.id, group=seller, meta={"seller": seller}, session=db.session
    ).id
    db.session.commit()
    return redirect(url_for(".page", upload_id=upload.id), 303)


@blueprint.get("/uploads/<uuid:upload_id>")
def page(upload_id):
    return render_template("progress.html", upload=db.get_or_404(Upload, upload_id))


@blueprint.get("/uploads/<uuid:upload_id>/progress")
def progress(upload_id):
    upload = db.get_or_404(Upload, upload_id)
    status = durable.get_execution(upload.execution_id).status
    db.session.refresh(upload)  # after the status, so that "completed" comes with the full count
    return {"status": status, "imported": upload.imported, "rows": upload.rows}


@blueprint.post("/uploads/<uuid:upload_id>/cancel")
def cancel(upload_id):
    durable.cancel(db.get_or_404(Upload, upload_id).execution_id, reason="Cancelled by the seller")
    return redirect(url_for(".page", upload_id=upload_id), 303)
