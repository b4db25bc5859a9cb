"""What a person typed into a triage form. A fault in it is shown beside the form, with their words kept."""

from datetime import date

from gpubench_ops.errors import InputError

LONGEST_NOTE = 2000


def note_of(typed: str) -> str:
    note = typed.replace("\r\n", "\n").strip()  # browsers send two characters for each line's end
    if len(note) > LONGEST_NOTE:
        raise InputError(f"the text has {len(note):,} characters, and at most {LONGEST_NOTE:,} are kept")
    if "\0" in note:
        raise InputError("the text holds a NUL character")
    return note


def date_of(typed: str) -> date:
    try:
        return date.fromisoformat(typed.strip())
    except ValueError:
        raise InputError("give the date until which to mute the alert, as YYYY-MM-DD") from None
