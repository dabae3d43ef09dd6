"""Telling an error's cause from what varies with the customer, the order and the request.

Two groups with one cause cost a second click, but one group with two causes retries what should
not be retried. So text is dropped only where its form shows that it varies.

The patterns are PostgreSQL's, in which the longest alternative wins, `\\m` begins a word and `\\M`
ends one. Each match is replaced by its one capturing group, if it has any.
"""

import sqlalchemy as sa

from durable.sql.expressions import Column, inline

_READ = 800, 200  # characters at each end of a long error: a status often follows a page of HTML
_COMPARED = 400, 40  # of what is left. Fewer, so that a longer id does not move the cut


def _any_case(words: str) -> str:
    return "(?:" + "".join(f"[{c}{c.upper()}]" if c.isalpha() else c for c in words) + ")"


_STATUS = r"[45][0-5]\d\M"
_NAMES_A_CODE = _any_case("http|status|code|errno|sqlstate|signal")
_CODES = (
    # HTTP 503, status_code=503, "code": "E1042", [Errno 111]
    rf"""{_NAMES_A_CODE}(?:/[\d.]+)?(?: was| is)?[ :='"#(]+[A-Z]*-?\d[\dA-Z]{{0,5}}\M""",
    r"\m[Ee]rror #?\d{1,5}\M",
    # Where nothing names it, only a number that could be a status of HTTP or SMTP.
    rf"(?:[a-z]: |[(\[']|\m(?:said|got|gave|with|returned|answered|replied|received) ){_STATUS}",
    rf"\m{_STATUS} [A-Z][A-Za-z]",  # 503 Service Unavailable
    r"\m[45]\.\d\.\d{1,3}\M",  # SMTP's 5.1.1
    r"\m[A-Z]{1,2}\d\d\M",  # a bank's R01 or AM04
    rf"(?:^|failed: )[A-Z]\w*[a-z]\w*:(?: {_STATUS})?",  # an exception's class, such as Http404
)
_NUMBERS = (
    r"[0-9a-f]{8}(?:-[0-9a-f]+){4}",
    r"[A-Za-z]*\d[A-Za-z\d]*(?:[.,:-]\d[A-Za-z\d]*)*",
    r"(?:[Zz]ip|[Pp]ostal|[Pp]romo|[Dd]iscount)[ _]code\W+\w+",
)
_ENDS_A_NAME = r'\s"<>()\[\]{},;:=/'
_VARYING = (
    # The row and the statement that PostgreSQL and SQLAlchemy quote.
    r"\n(?:DETAIL:  (?:Key|Failing row)|CONTEXT:|LINE \d|\[SQL:).*",
    # A value that could not be read or found.
    r"""((?:invalid input|invalid literal|could not convert|No such) [^:\n]*: )['"][^\n]*['"]""",
    # A path, or an address after its host.
    r"""(://[^\s"/?]*|[\s'"])[/?][^\s"]*""",
    rf"[^{_ENDS_A_NAME}]+@[^'{_ENDS_A_NAME}]+",
    # An id like Stripe's, which need not hold a digit.
    r"(\m[a-z]{2,5}_)(?=[a-z]*[A-Z])[A-Za-z]{14,}\M",
    f"({'|'.join(_CODES)})|{'|'.join(_NUMBERS)}",
)
_PUNCTUATION = " ,.-'\""  # which comes and goes with a value's sign, length and apostrophes


def error_excerpt(error: Column) -> Column:
    """As much of an error as decides its group."""
    head, tail = map(inline, _READ)
    ends = sa.func.concat(sa.func.left(error, head), inline(" ... "), sa.func.right(error, tail))
    is_long = sa.func.char_length(error) > inline(sum(_READ))
    return sa.case((is_long, ends), else_=sa.func.coalesce(error, inline(""))).collate("C")


def error_group(task: Column, excerpt: Column) -> Column:
    """A short key that the errors of one task share if they have one cause."""
    for pattern in _VARYING:
        excerpt = sa.func.regexp_replace(excerpt, pattern, r"\1", inline("g"))
    # In FROM, so that it is worked out once for both of its ends.
    cause = sa.func.translate(excerpt, _PUNCTUATION, inline("")).column_valued("cause")
    head, tail = map(inline, _COMPARED)
    whole = sa.func.concat(task, inline(" "), sa.func.left(cause, head), sa.func.right(cause, tail))
    key = sa.select(sa.func.left(sa.func.md5(whole), inline(10)))
    return key.correlate_except(cause.table).scalar_subquery()
