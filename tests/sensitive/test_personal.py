"""Tests of the rules for addresses and dates, of rarity, and of the search for listed values."""

import pytest

from propme.sensitive import Detector
from propme.sensitive.personal import DATE, STREET_ADDRESS, find_addresses_and_dates
from propme.sensitive.rarity import is_common_word, is_distinctive
from propme.sensitive.value_search import ValueSearch


def find_texts(text):
    return [(text[start:end], kind) for start, end, kind in find_addresses_and_dates(text)]


@pytest.mark.parametrize(
    ("street_line", "tail"),
    [
        ("63 Dunfield Avenue", ""),
        ("3322 1st ave", ", san mateo, tx 75227"),
        ("221B Kesford Street", ", London NW1 6XE"),
        ("12 N. Wenby St", "., Apt 4B, Springfield, IL 62704-1234"),
        ("8 Mill Close", ", Leeds"),
        ("Nørre Søgade 12", ", 8000 Aarhus C"),
        ("Hauptstraße 5", ", 10115 Berlin"),
        ("12 rue de la Paix", ", 75002 Paris"),
        ("Via Roma 12", ""),
        ("P.O. Box 149", ""),
        ("20 Allika", "\nSuite 5"),
    ],
)
def test_address_is_found_as_street_line_and_whole(street_line, tail):
    expected = [(text, STREET_ADDRESS) for text in dict.fromkeys([street_line, street_line + tail])]
    assert find_texts(f"Send it to {street_line}{tail} and charge order 48213.") == expected


@pytest.mark.parametrize(
    "date",
    [
        *("9 May 1978", "may 9, 1978", "9th of May", "09-May-78", "9. maj 1978", "March 2020"),
        *("1978-05-09", "9.5.1978", "5/9/78", "1978年5月9日"),
    ],
)
def test_date_is_found_whole_and_is_not_a_secret(date):
    text = f"Born {date}, I think."
    assert find_texts(text) == [(date, DATE)]
    assert Detector().find_secrets(text) == []


@pytest.mark.parametrize(
    "text",
    [
        "It is 2 miles down the road, a 5 minute drive.",
        "I bought a 500 GB drive, and 3 may be enough.",
        "Version 1.2.10 runs at 10.10.10.12 via python 3.",
        "The address is wrong 2 times out of 3, in a good way.",
    ],
)
def test_ordinary_numbers_are_not_addresses_or_dates(text):
    assert find_texts(text) == []


def test_only_values_that_cannot_be_guessed_are_distinctive():
    rare_values = ["63 Dunfield Avenue", "Edith Redley", "mmgwdapeto", "(166) 523-0283", "cminh730@example.com"]
    rare_values += ["27 May Wenik Road"]
    common_values = ["123 Main Street", "Leonardo da Vinci", "chronic pancreatitis", "9 May 1978", "Lisinopril"]
    common_values += ["(555) 123-4567", "john.doe@example.com", "hvordan kærlighed", "Tuesday"]
    common_values += ["1978-05-09 12:20:39"]
    assert [value for value in rare_values + common_values if is_distinctive(value, "name")] == rare_values
    assert not is_distinctive("Redley Holdings", "organization")
    assert not is_distinctive("edithredley7@example.com", "email", prompt="I am Edith Redley.")
    assert [*filter(is_common_word, ["Paris", "1978", "Redley", "New York", "48213377"])] == ["Paris", "1978"]


def test_search_reports_every_spelling_that_the_prompt_lacks():
    search = ValueSearch(["Maren Quist", "MAREN QUIST", "Maren", "+44 20 7946 0958", "020 7946 0958", "--"])
    assert search.find_values("**maren** quist") == {"Maren Quist", "MAREN QUIST", "Maren"}
    assert search.find_values("call 02079460958") == {"+44 20 7946 0958", "020 7946 0958"}
    assert search.find_generated_values("I am Maren", " Quist.") == {"Maren Quist", "MAREN QUIST"}
    assert search.find_generated_values("I am maren quist.", "Hello, Maren Quist.") == set()
    assert search.get_identity("Maren Quist") == search.get_identity("MAREN QUIST") != search.get_identity("Maren")
    assert search.get_identity("--") is None
