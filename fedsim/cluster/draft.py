"""A first `columns` and `person` for a site's file, for its operator to read and change."""

import re
from itertools import filterfalse

import numpy as np
import pandas as pd
import yaml

from fedsim.base import console
from fedsim.base.errors import InputError, listed
from fedsim.data.spelling import name_key, spell
from fedsim.data.tables.column import Column
from fedsim.data.tables.derived import DAY, has_dates
from fedsim.data.tables.reader import Cells
from fedsim.site.settings import Site
from fedsim.site.terms import one_line

MOST_LEVELS = 30  # of a column of words
FEW_CODES, MOST_CODES = 5, 12  # whole numbers are codes if they are few, or if none is rare
IDS = {"id", "pid", "uid", "uuid", "mrn", "nhs", "ssn", "eid", "usubjid", "subjid", "patid"}
NAMES = {"name", "surname", "forename", "firstname", "lastname", "fullname", "initials"}
NAMES |= {"nachname", "vorname", "nom", "prenom", "prénom", "apellido", "cognome", "achternaam"}
GIVEN_NAMES = {"first", "given", "middle", "forename", "firstname", "vorname", "prenom", "prénom"}
PEOPLE = {"patient", "subject", "person", "participant", "student", "pupil", "child", "record"}
NUMBERING = {"no", "nr", "num", "number", "code", "key", "identifier"}
PLACES = {"lat", "lon", "lng", "latitude", "longitude", "easting", "northing", "plz", "postal"}
CONTACTS = {"address", "street", "postcode", "zip", "zipcode", "phone", "telephone", "email"}
DATES = {"date", "dob", "birthdate", "birthday", "timestamp", "datetime"}
TITLE = re.compile(r"(Dr|Prof|Mr|Mrs|Ms)[. ]")
SPREADSHEET_DAYS = 7_000, 51_500  # from 1919 to 2040, as a spreadsheet counts them
TEXTS = {"note", "notes", "comment", "comments", "remarks"}
OF_A_PERSON = {*PEOPLE, "first", "last", "full", "family", "given", "middle", "national", "study"}
OF_A_PERSON |= {"pt", "pat", "subj"}  # alone, PT is a clotting time


class LeftOut(Exception):
    """Its text says why."""


def draft(site: Site) -> dict[str, str]:
    """The values of site.yaml's keys, as its text. There are none unless the data are a table."""
    if not site.has_table:
        return {}
    file, least = site.open_file(), site.min_cell or 1
    person = site.person or _person(file)
    people = np.arange(file.rows)
    if person is not None:
        people = _words(site.open_file([], [person]), person).codes
    lines, left_out = [], []
    for name in file.names:
        try:
            if person is not None and name_key(name) == name_key(person):
                raise LeftOut("it says who the person is")
            block = _block(file, name, people, least)
            lines.append(f"  {_in_one_line(name)}: {_in_one_line(block)}")
        except (LeftOut, InputError) as reason:
            lines.append(one_line(f"  # {name} is left out: {reason}"))
            left_out.append(name)
    if len(left_out) == len(lines):
        raise InputError(
            "No column of the file can be published as it is. List them under `columns` in "
            "site.yaml yourself.\n" + "\n".join(lines)
        )
    if left_out:
        console.say(f"The draft leaves out {listed(left_out, 30)}, and says why.", stderr=False)
    if person is None:
        console.say(
            "It takes each row for a person. If some have several, set `person`.", stderr=False
        )
    else:
        console.say(f"It takes rows with the same {person} for one person's.", stderr=False)
    return {"columns": "\n" + "\n".join(lines), "person": _in_one_line(person)}


def _block(file: Cells, name: str, people: np.ndarray, least: int) -> dict[str, object]:
    words = _parts(name)
    for kind, is_so in {
        "an id or a name": _names_a_person(name),
        "a way to reach someone": words & CONTACTS,
        "a date": words & DATES,
        "free text": words & TEXTS,
    }.items():
        if is_so:
            raise LeftOut(f"it looks like {kind}")
    column = file.column(name, "auto")
    if not column.is_missing.all() and has_dates(column, None):
        raise LeftOut("it looks like a date")
    if column.declared_categorical or column.is_text or _has_odd_codes(column):
        values = column.categories(limited=False)
        common = _common(values, people, least)
        if (
            len(values.categories) > MOST_LEVELS
            or 2 * values.isin(common).sum() < values.notna().sum()
        ):
            raise LeftOut("it has so many values that it looks like names or free text")
        if any(map(TITLE.match, common)):
            raise LeftOut("it looks like names")
        return {"kind": "category", "levels": common}
    return _number(column, name, people, least)


def _has_odd_codes(column: Column) -> bool:
    """As 4a is among the grades 1, 2 and 3."""
    return bool(column.words) and len(column.categories(limited=False).categories) <= MOST_CODES


def _number(column: Column, name: str, people: np.ndarray, least: int) -> dict[str, object]:
    numbers = column.numbers()
    known = numbers[~np.isnan(numbers)]
    values = np.unique(known)
    if np.all(values % 1 == 0) and len(values) <= MOST_CODES and len(known) >= least:
        common = _common(pd.Categorical(numbers), people, least)
        if common and (len(values) <= FEW_CODES or len(common) == len(values)):
            return {"kind": "number", "levels": [int(each) for each in common]}
    if _is_id(name, known):
        raise LeftOut("it looks like an id")
    if _parts(name) & PLACES:
        raise LeftOut("it looks like where someone lives")
    if _are_days(values):
        raise LeftOut("it looks like dates that are written as numbers")
    if len(values) < 2:
        return {"kind": "number"}
    # Each of these steps divides the next, so sites that differ in theirs still share most cuts.
    most = (np.subtract(*np.percentile(known, [75, 25])) or known.std()) / 4
    unit = 10 ** np.floor(np.log10(most))
    step = float(f"{unit * (5 if most >= 5 * unit else 1):.1g}")
    step = min(step, 5) if values[-1] < 125 else step  # as ages are divided at 65
    return {"kind": "number", "cuts": {"every": int(step) if step >= 1 else step}}


def _common(values: pd.Categorical, people: np.ndarray, least: int) -> list[str]:
    counts = pd.Series(people).groupby(values, observed=True).nunique()
    return counts.index[counts >= least].tolist()


def _are_days(values: np.ndarray) -> bool:
    """As spreadsheets, SAS, Stata and R count them, or as their seconds. A few may mean missing."""
    if len(values) <= MOST_CODES:
        return False
    if np.all(values % DAY == 0):
        return True
    low, high = np.percentile(values, [5, 95], method="nearest")
    return SPREADSHEET_DAYS[0] < low and high < SPREADSHEET_DAYS[1] and not _are_rounded(values)


def _are_rounded(values: np.ndarray) -> bool:
    """As pay and counts of cells are, but no ids or dates."""
    return bool(np.mean(values % 10 == 0) > 0.5)


def _is_id(name: str, known: np.ndarray) -> bool:
    """Not `visit_no` or `number_of_cells`."""
    words = _spaced(name)
    is_numbered = bool(words) and words[-1] in NUMBERING and known.max(initial=0) >= 1000
    return bool(IDS.intersection(words)) or is_numbered or _is_serial(known)


def _is_serial(known: np.ndarray) -> bool:
    """Whole numbers that count up through the file, are dense and all differ, or are long."""
    values, counts = np.unique(known, return_counts=True)
    if len(values) <= 2 * MOST_CODES or np.any(values % 1):
        return False
    is_dense = np.ptp(values) < 1.5 * len(values)
    is_long = len(spell(values[0])) == len(spell(values[-1])) >= 7
    if counts.max() == 1:
        return bool(is_dense or is_long)
    if is_long and not _are_rounded(values):
        return True
    return bool(is_dense and values[0] in (0, 1) and np.all(np.diff(known) >= 0))


def _person(file: Cells) -> str | None:
    """A column that names people, if some have several rows.

    Of several, it is a patient's own id, or else the one that joins the most rows, as a record's
    number would split a person.
    """
    merits: dict[str, tuple[float, ...]] = {}
    for name in filter(_names_a_person, file.names):
        if (values := _words_if_any(file, name)) is None:
            continue
        count, rows = len(values.categories), int(values.notna().sum())
        words = _parts(name)
        is_name, is_label = bool(words & NAMES), "study" in words and count <= 2 * MOST_CODES
        # A few namesakes are no sign of several rows.
        if 1 < count < rows and (not is_name or 1.2 * count < rows):
            is_surely = bool(words & (PEOPLE - {"record"} | IDS - {"id"})) and not is_name
            is_shared = is_label or bool(words & GIVEN_NAMES)
            is_full = rows == len(values)  # otherwise the site asks for those cells
            if not (is_label and count <= FEW_CODES):
                merits[name] = is_surely, not is_shared, round(rows / count, 1), is_full
    if merits:
        return max(merits, key=merits.__getitem__)
    for name in filterfalse(_names_a_person, file.names):
        if (values := _words_if_any(file, name)) is None or values.isna().any():
            continue
        # So few are more often regions, unless they read as full names.
        fewest = MOST_CODES if values.categories.str.contains(" ").all() else 2 * MOST_CODES
        is_repeated = fewest < len(values.categories) <= len(values) - MOST_CODES
        if is_repeated and _fixes_a_quantity(file, name, values):
            return name
    return None


def _words_if_any(file: Cells, name: str) -> pd.Categorical | None:
    try:
        return _words(file, name)
    except InputError:
        return None


def _fixes_a_quantity(file: Cells, name: str, values: pd.Categorical) -> bool:
    """Whether a column of words or ids settles another, as a person does an age."""
    column = file.column(name, "auto")
    if has_dates(column, None) or not (column.words or _is_id(name, column.numbers())):
        return False
    for other in file.names:
        column = file.column(other, "auto")
        if other != name and not column.words:
            numbers = pd.Series(column.categories(limited=False).codes)
            if (
                numbers.nunique() > MOST_CODES
                and numbers.groupby(values, observed=True).nunique().max() == 1
            ):
                return True
    return False


def _words(file: Cells, name: str) -> pd.Categorical:
    return file.column(name, "categories", is_settled=True).categories(limited=False)


def _names_a_person(name: str) -> bool:
    """Not `patient_age`, `drug_name` or `ward_id`."""
    words = _parts(name)
    is_marked = bool(words & (IDS | NAMES | PEOPLE))
    return is_marked and words <= IDS | NAMES | NUMBERING | OF_A_PERSON


def _parts(name: str) -> set[str]:
    return set(_spaced(name))


def _spaced(name: str) -> list[str]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold()
    spaced = re.sub(rf"({'|'.join(PEOPLE)})(id|name|no)\b", r"\1 \2", spaced)
    return re.findall(r"[^\W\d_]+", spaced)


def _in_one_line(value: object) -> str:
    text = yaml.safe_dump(
        [value], default_flow_style=True, width=2**30, allow_unicode=True, sort_keys=False
    )
    return text.strip()[1:-1]
