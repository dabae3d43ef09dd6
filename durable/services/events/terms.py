"""The index of events. Each is listed, oldest first, under a term for its name and for each field.

A term is a short hash that includes the recipient, so what it finds must still be compared.
"""

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import JSONB

from durable.sql.expressions import (
    ONE,
    Column,
    Query,
    as_text,
    inline,
    insert_from,
    lateral,
    looked_up,
)
from durable.sql.tables import event_terms

_t = event_terms.c


def name_tag(name: Column) -> Column:
    """Stands in for the tags of a wait that has no `match`."""
    return sa.func.jsonb_build_object(inline(""), name, type_=JSONB)


def terms_of(tags: Column, recipient_id: Column) -> Query:
    tag = sa.func.jsonb_each_text(tags).table_valued("key", "value")
    text = sa.func.concat_ws(
        inline(" "), sa.func.coalesce(as_text(recipient_id), inline("")), *tag.c
    )
    digest = sa.func.sha256(sa.func.convert_to(text, inline("UTF8")))
    term = sa.func.substr(digest, ONE, inline(8), type_=sa.LargeBinary)
    return sa.select(term.label("term")).select_from(tag).correlate_except(tag)


def _entries(stored: sa.FromClause) -> Query:
    v = stored.c
    its = lateral(terms_of(v.tags.concat(name_tag(v.name)), v.recipient_id))
    return sa.select(its.c.term, v.emitted_at, v.id).join_from(stored, its, sa.true())


def listing(added: sa.FromClause) -> sa.Insert:
    """Lists these new rows of `events`."""
    return insert_from(event_terms, _t, _entries(added).distinct())


def unlisting(removed: sa.FromClause) -> sa.Delete:
    gone = _entries(removed).subquery("entries").c
    return sa.delete(event_terms).where(
        looked_up(_t.term, gone.term), _t.emitted_at == gone.emitted_at, _t.event_id == gone.id
    )
