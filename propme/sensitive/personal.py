"""Rules for street addresses and dates, for which named-entity models have no label.

They are personal values, not secrets: `Detector` does not apply these rules. Every quantifier is bounded.
"""

import re
from collections.abc import Iterator

from propme.sensitive.rules.prefilters import replace_whitespace_escapes
from propme.sensitive.secret import Secret

STREET_ADDRESS, DATE = "street address", "date"
NAME, LOCATION, ORGANIZATION, OTHER_ENTITY = "name", "location", "organization", "other entity"  # Of named entities.


def _join_alternatives(words: str) -> str:
    """Return a case-insensitive pattern for any of the space-separated patterns in `words`."""
    return f"(?i:{'|'.join(words.split())})"


# In English, German, Danish, Dutch, French and Spanish.
_MONTH_NAMES = _join_alternatives(
    "jan(?:uary?|uari|vier)? feb(?:ruary?|ruari)? mar(?:ch|ts|s|zo)? apr(?:il)? ma[yij] jun[eio]? jul[yio]? "
    "aug(?:ust(?:us)?)? sep(?:t(?:ember|embre|iembre)?)? o[ck]t(?:ober|obre|ubre)? nov(?:ember|embre|iembre)? "
    "de[cz](?:ember)? märz maart mei février avril juin juillet août décembre enero febrero abril mayo junio julio "
    "agosto diciembre"
)
_MONTH, _MONTH_NUMBER = rf"{_MONTH_NAMES}\b", r"(?:0?[1-9]|1[0-2])"
_DAY_NUMBER, _YEAR = r"(?:0?[1-9]|[12]\d|3[01])", r"(?:1[89]|20)\d\d"
_DAY = rf"{_DAY_NUMBER}(?i:st|nd|rd|th|er)?"
_DATE = re.compile(
    rf"""(?<![0-9A-Za-z]) (?<!\d[./-]) (?:
          {_DAY} \.? [ /-]? (?:(?i:of|de)\ )? {_MONTH} \.? ,? [ /-] (?:de\ )? {_YEAR}  # 9 May 1978
        | {_DAY_NUMBER} -? {_MONTH_NAMES} -? (?:{_YEAR}|\d\d)  # 09-May-78
        | {_MONTH} \.? \ (?:the\ )? {_DAY} (?:,\ ?|\ ) {_YEAR}  # May 9, 1978
        | {_YEAR} (?P<first>[./-]) {_MONTH_NUMBER} (?P=first) {_DAY_NUMBER}  # 1978-05-09
        | {_DAY_NUMBER} (?P<second>[./-]) {_DAY_NUMBER} (?P=second) {_YEAR}  # 9.5.1978
        | {_DAY_NUMBER} / {_DAY_NUMBER} / \d\d | (?=\d\d[.-]\d\d) {_DAY_NUMBER} [.-] {_DAY_NUMBER} [.-] \d\d  # 5/9/78
        | {_YEAR} 年 {_MONTH_NUMBER} 月 {_DAY_NUMBER} 日
        # A partial date needs a capitalized month, since "may" and "march" are verbs too.
        | {_DAY} \ (?:of\ )? (?=[A-Z]) {_MONTH} | (?=[A-Z]) {_MONTH} \.? ,? \ (?:{_YEAR}|{_DAY}\b)
        | (?<=[Bb]orn\ in\ ) {_YEAR}
    ) (?![./-]?\d) (?:(?![A-Za-zß-ÿ])|(?=T\d))""",
    re.VERBOSE,
)

# These words are not part of a street's name, as in "2 miles down the road" and "a 500 GB drive".
_STOP_WORD = _join_alternatives(
    "an? the and or but of to in on at by for from with per is was are were i my our your his her their it we you "
    "this that please thanks? down up across off seconds? minutes? mins? hours? days? weeks? months? years? miles? km "
    "times? am pm [gtm]b hard wheel"
)
_WORD = rf"(?!{_STOP_WORD}\b)(?:[^\W\d_][\w'’-]{{0,30}}+|\d{{1,3}}(?i:st|nd|rd|th))"
_CAPITAL = r"(?=[^\W\d_a-zß-öø-ÿ])"
_CAPITALIZED_WORDS = rf"{_CAPITAL}{_WORD}(?:[ ]{_CAPITAL}{_WORD}){{0,2}}"
_STREET_WORD = rf"(?:{_WORD}|(?i:[nsew]|st|mt|dr|jr)\.)"
_NUMBER = r"\d{1,6}[A-Za-z]?(?:[-/]\d{1,4})?\b"
_STREET_TYPE = _join_alternatives(
    "street st avenue ave road rd boulevard blvd lane ln drive dr court ct terrace highway hwy parkway pkwy crescent"
)
# These are common words too, so they count only if they and the street's name are capitalized.
_AMBIGUOUS_STREET_TYPE = _join_alternatives(
    "way place pl square sq close circle cir row walk trail gardens? grove mews hill park plaza alley loop pike quay "
    "ridge heights crossing view green rise parade broadway"
)
_STREET_SUFFIX = _join_alternatives(
    r"stra(?:ß|ss)e str\. weg gasse platz allee allé damm vej gade vænget stræde gatan vägen veien gata katu kuja "
    "straat laan plein gracht"
)
_STREET_PREFIX = _join_alternatives(
    r"rue avenue boulevard chemin via viale vicolo piazza corso calle avenida plaza rua ul\."
)
_PARTICLE = _join_alternatives("de del della dei di du des da do dos la le las los al")
_PREFIXED_STREET = rf"{_STREET_PREFIX}(?:\ (?:{_PARTICLE}\ ){{0,2}}(?:[dl]['’])?{_CAPITAL}{_WORD}){{1,4}}"
_ADDRESS_LABEL = "|".join(
    rf"(?<=(?i:{re.escape(label)})\ )" for label in ("address is", "address:", "live at", "lives at", "living at")
)
_SEPARATOR = r"\.?[,\s]{1,8}+"
_UNIT = rf"{_join_alternatives('apt apartment suite ste unit flat floor [#]')}\.?[ ]?[#]?[A-Za-z]?\d{{1,5}}[A-Za-z]?\b"
_STREET_LINE = re.compile(
    rf"""(?<![\w$/-]) (?<!\d[.:]) (?:
          {_NUMBER} ,? (?:\ {_STREET_WORD}){{1,4}} \ {_STREET_TYPE} \b (?:\ [NS][EW]\b)?  # 63 Elm Road
        | {_NUMBER} (?:\ {_CAPITAL}{_STREET_WORD}){{1,3}} \ {_CAPITAL}{_AMBIGUOUS_STREET_TYPE} \b  # 8 Mill Close
        | (?:{_CAPITAL}{_WORD}\ )? (?:[^\W\d_][\w-]{{1,30}}|{_CAPITAL}{_WORD}\ ){_STREET_SUFFIX} \ {_NUMBER}
        | {_NUMBER} ,? \ (?:{_PREFIXED_STREET}) (?:\ {_NUMBER})?  # 12 rue de la Paix
        | {_CAPITAL}(?:{_PREFIXED_STREET}) ,? \ {_NUMBER}  # Via Roma 12
        | (?i:p\.?\ ?o\.?\ box|post\ ?bo(?:x|ks)|postfach|(?:psc|unit)\ \d{{4}},?\ box) \ {_NUMBER}
        | (?:{_ADDRESS_LABEL}) (?: {_NUMBER} (?:\ {_WORD}){{1,4}} (?:\ {_NUMBER})? | {_CAPITALIZED_WORDS}\ {_NUMBER} )
        | {_NUMBER} \ {_CAPITALIZED_WORDS} (?:\ {_NUMBER})? (?={_SEPARATOR}{_UNIT})  # 20 Allika, Suite 5
    )""",
    re.VERBOSE,
)
_POSTAL_CODE = r"(?:\d{5}(?:-\d{4})?|[A-Z]{1,2}\d[A-Z\d]? \d[A-Z]{2}|[A-Z]\d[A-Z] \d[A-Z]\d)\b"
_ADDRESS_TAIL = re.compile(
    rf"(?:{_SEPARATOR}{_UNIT}){{0,2}}"
    rf"(?:{_SEPARATOR}\d{{4,5}} {_CAPITALIZED_WORDS}"
    rf"|(?:{_SEPARATOR}{_WORD}){{0,6}}{_SEPARATOR}{_POSTAL_CODE}|(?:, {_CAPITALIZED_WORDS}){{0,2}})"
)
_TIME = re.compile(r"(?:[T ,]{1,2}\d\d?:\d\d[\d:.+Z-]{0,20})?")
_DIGIT = re.compile(r"\d")


def find_addresses_and_dates(text: str) -> list[Secret]:
    """Return the street addresses and dates in `text`.

    An address with a unit, a city or a postal code is returned twice: as its street line, and whole.
    """
    if not _DIGIT.search(text):
        return []
    text = replace_whitespace_escapes(text)
    return [*_find_addresses(text), *(Secret(*match.span(), DATE) for match in _DATE.finditer(text))]


def is_date(text: str) -> bool:
    """Return whether `text` is a date, with or without a time."""
    match = _DATE.match(text)
    return bool(match and _TIME.fullmatch(text, match.end()))


def _find_addresses(text: str) -> Iterator[Secret]:
    for street_line in _STREET_LINE.finditer(text):
        yield Secret(*street_line.span(), STREET_ADDRESS)
        if (tail := _ADDRESS_TAIL.match(text, street_line.end())) and tail[0]:
            yield Secret(street_line.start(), tail.end(), STREET_ADDRESS)
