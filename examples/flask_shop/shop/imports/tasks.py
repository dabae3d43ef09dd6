from uuid import UUID

from sqlalchemy import select
from sqlalchemy.dialects.postgresql import insert
from sqlalchemy.orm import Session

from durable import Context

from shop.extensions import durable
from shop.models import Chunk, Listing, Upload

# However many files one seller uploads, they share this allowance.
listing_writes = durable.limit("listing writes", concurrency=5, rate=(10, "1s"))


@durable.task(queue="imports")
def import_upload(ctx: Context, upload_id: UUID) -> int:
    """Cancelling it cancels its chunks. Those that are already imported stay."""
    chunks = ctx.transaction("list", list_chunks, upload_id)
    return sum(ctx.map("chunks", import_chunk, chunks, concurrency=5))


@durable.task(queue="imports")
def import_chunk(ctx: Context, chunk_id: int) -> int:
    allowance = listing_writes.per(ctx.meta["seller"])  # a child inherits its parent's meta
    return ctx.transaction("save", save_chunk, chunk_id, limit=allowance)


def list_chunks(session: Session, upload_id: UUID) -> list[int]:
    return list(session.scalars(select(Chunk.id).filter_by(upload_id=upload_id).order_by(Chunk.id)))


def save_chunk(session: Session, chunk_id: int) -> int:
    """The listings and the count commit with the step, so a crash counts no row twice."""
    chunk = session.get_one(Chunk, chunk_id)
    upload = chunk.upload
    new = insert(Listing).values(seller=upload.seller, upload_number=upload.number)
    upsert = new.on_conflict_do_update(
        index_elements=["seller", "sku"],
        set_={column: new.excluded[column] for column in ("name", "cents", "upload_number")},
        where=Listing.upload_number < new.excluded.upload_number,  # the newer upload wins
    )
    # In one order, so that two uploads of the same products cannot deadlock.
    rows = sorted(chunk.rows, key=lambda row: row["sku"])
    saved = session.scalars(upsert.returning(Listing.sku), rows).all()
    upload.imported = Upload.imported + len(rows)
    upload.outdated = Upload.outdated + len(rows) - len(saved)
    session.delete(chunk)
    return len(rows)
