"""Detect passwords and keys of any format by the label that precedes them.

The keyword plugin of detect-secrets is not used: it returns no offsets, and misses `api_key: str = "..."`.
"""

import re
from collections.abc import Iterator

from propme.sensitive.secret import KEY, LOW_CONFIDENCE, Secret

_URL_PASSWORD = re.compile(r"://[^\s:/@]{0,64}+:([^\s/]{1,128})@")
_LABEL_SUBSTRINGS = ("pass", "pwd", "kode", "secret", "token", "key", "bearer")  # Every _LABEL match contains one.
_LABEL = re.compile(  # Matched against lowercase text.
    r"""(?P<word> pass(?:word|wd|phrase|wort|)|pwd|adgangskode|kodeord|secret|token|key ) (?:_base|_?[0-9])?
        (?P<qualifier> (?:_[a-z0-9]{1,12}){1,2} | \ (?:for|of|to|on)\ [\w .'@-]{1,40}?(?=\ (?:is|was)\b|:) )?
        ["'\]*]{0,3}+ (?: :\ ?[\w\[\]]{1,20}(?:\ \|\ none)?(?=\ ?=) )?    # A closing quote, or a type.
        [ \t]{0,40}+ (?: => | := | ={1,3} | :(?!:) | \b(?:is|er|was|var)\b:? ) (?:\*\*\ )? [ \t]{0,40}+
      | bearer\ +""",
    re.VERBOSE,
)
_KEY_NAME = re.compile(r"(?:api|access|secret|private|auth|account|client|licen[sc]e|encryption|signing)[ _-]?\Z")
_QUOTED = re.compile(r"""[bru]?(["'`])((?:\\.|(?!\1).){0,512}+)(?:\1|$)""", re.MULTILINE)
_UNQUOTED = re.compile(r"""[^\s"'`]{1,512}""")
_NEXT_FIELD = re.compile(r"[&;,][A-Za-z_]+=|</|[.,;:)\]}>]{1,4}\Z")

_PLACEHOLDER = re.compile(
    r"[<{\[].*[>}\]]\Z|<[a-z_-]+\Z|%\(|%\w+%\Z|\$[{(]|\$[a-z_]+\Z"  # A template or a variable.
    r"|(.)\1+\Z|.*(?:your|xxxx|\.\.\.)"  # A placeholder value.
    r"|\+[\w.]+\)"  # Code after a string literal that ends in a label, as in f("PWD="+path).
    r"|[a-z_ -]*(?:pass(?:word|wd)?|secret|key|token)[a-z_ -]*\Z",  # The name of a secret, not its value.
    re.IGNORECASE,
)
_CODE = re.compile(
    r"""[&*!(]?[A-Za-z_]\w* (?: (?:(?:\.|->|::)[A-Za-z_]\w*)+ (?:\Z|[(\[{]) | [(\[{] )  # An attribute or a call.
      | \w+(?:Key|Token|Password)\Z | -?0x[0-9A-Fa-f]{1,16}\Z                           # A variable or a constant.""",
    re.VERBOSE,
)
_RANDOM_WORD = re.compile(r"[0-9A-Za-z+/]{16}")


def find_credentials(text: str, lowercase_text: str) -> Iterator[Secret]:
    """Yield the URL passwords and labelled credentials in `text`."""
    for match in _URL_PASSWORD.finditer(text) if "@" in text else ():
        yield Secret(match.start(1), match.end(1), LOW_CONFIDENCE if _PLACEHOLDER.match(match[1]) else KEY)

    if not any(substring in lowercase_text for substring in _LABEL_SUBSTRINGS):
        return
    for label in _LABEL.finditer(lowercase_text):
        if quoted := _QUOTED.match(text, label.end()):
            start, value = quoted.start(2), quoted[2]
        elif unquoted := _UNQUOTED.match(text, label.end()):
            start, value = unquoted.start(), _NEXT_FIELD.split(unquoted[0], maxsplit=1)[0]
        else:
            continue
        if kind := _classify_value(value, label, is_quoted=quoted is not None):
            yield Secret(start, start + len(value), kind)


def _classify_value(value: str, label: re.Match[str], is_quoted: bool) -> str | None:
    """Return `KEY`, `LOW_CONFIDENCE` or None for `value`. An ambiguous `label` requires a more random value."""
    digit_count = sum(map(str.isdigit, value))
    if not value or not (is_quoted or digit_count or re.search(r"\w[!#$%@]", value)):
        return None
    is_literal = not _PLACEHOLDER.match(value) and (is_quoted or not _CODE.match(value))
    is_one_word = len(value.split()) == 1

    if _is_secret_label(label):
        # A qualifier may name a property of the secret, as in password_file, so its value needs a digit.
        is_secret = is_literal and len(value) >= 6 and (digit_count > 0 or (is_one_word and not label["qualifier"]))
        return KEY if is_secret else LOW_CONFIDENCE
    if not is_literal or not is_one_word or not 0 < digit_count < len(value):
        return None
    if label["word"] in ("key", "pass"):
        return KEY if digit_count >= 3 and _RANDOM_WORD.search(value) else None
    return KEY if len(value) >= 8 else None


def _is_secret_label(label: re.Match[str]) -> bool:
    """Return whether `label` is unambiguous, unlike a dictionary "key", a parser "token" or a compiler "pass"."""
    before = label.string[max(0, label.start() - 12) : label.start()]
    if label["qualifier"] and not label["word"].startswith(("passw", "passp")):
        return False
    if label["word"] in ("key", "token"):
        return _KEY_NAME.search(before) is not None
    if label["word"] == "pass":
        return before.endswith(("db_", "smtp_", "mail_", "user_", "admin_"))
    return label["word"] is not None
