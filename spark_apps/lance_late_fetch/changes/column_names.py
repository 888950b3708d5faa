"""Follows a table's columns back through renames and casts."""

from lance_late_fetch.table.effects import Effect
from lance_late_fetch.table.history import History


def names_at(history: History, version: int) -> dict[str, str] | None:
    """Returns the name that each of the head's columns had at a version, if it was there. None if that is unknown.

    Lance gives a dropped column's id and name to new ones, so the two ends alone do not tell.
    """
    later = history.head.version
    names = {name: name for name in history.columns(later).values()}
    steps = [(step.before, step.effect) for step in history.steps(version) if step.before >= version]
    has_gap = False
    for earlier, effect in [*steps, (version, Effect.UNKNOWN)]:
        if earlier == later:
            continue
        if not history.is_readable(earlier):
            has_gap = True
            continue
        before, after = history.columns(earlier), history.columns(later)
        if effect is Effect.OVERWRITTEN and not has_gap:
            former = {name: name for name in before.values()}
        elif has_gap or (effect is Effect.UNKNOWN and later - earlier > 1):
            if not before.items() <= after.items():
                return None
            former = {name: name for name in before.values()}
        else:
            # A cast gives a column a new id, in one commit.
            cast = {
                name: name for number, name in before.items() if number not in after and later - earlier == 1
            }
            former = cast | {name: before[number] for number, name in after.items() if number in before}
        names = {now: former[then] for now, then in names.items() if then in former}
        later, has_gap = earlier, False
    return names
