"""Tests of secret detection and masking."""

import itertools
import random
import re
import subprocess
import sys

import phonenumbers
import pytest
from fake_secrets import PEM_BODY, SECRETS
from hypothesis import given, settings
from hypothesis import strategies as st
from stdnum import iban, luhn

from propme.errors import PropMeError
from propme.sensitive import ACCOUNT, KEY, MASK, PHONE, Detector, Masker, parse_pattern
from propme.sensitive.rules import issued_keys
from propme.sensitive.rules.phones import REGIONS_WITH_LEADING_ZERO

NON_SECRET_TEXTS = [
    "pythia-70m@step1000",
    "gpt2@main",
    "Llama3-8B_lr3e-4_bs256_ep3_r16a32",
    "https://example.org/2024/01/15/page-1234567.html",
    "password = None; key = self.key; key = sha256(data); mask = 0x4111111111111111; icon@2x.png",
    "The account 2024-01-15 holds +1.2345678901, and 4111 1111 1111 1112 fails its check.",
    "U+2018..2019 in Visual C++ 2013-2022, ISSN 0164-0925, SCSI Card 39320A, dump: 6b 4c 53 67 18 07",
    "Stored 08-05-2021 18:32, sizes 128 256 512 1024 2048",
    "SIOCGTOKEN = -0x3f879678",
    "Document 00010203-0405-0607-0809-0a0b0c0d0e0f",
    "Copyright (c) 2001-2019, 2021 2022 2023. Released 2024-01-15 12:30:45 as version 3.11.7.",
    "@property\ndef f(a, b): return a @ b  # 127.0.0.1, 3.14159265358979, 1,234,567,890",
    "token = self.next_token(); key = sorted_keys[0]; password: str; npm i left-pad@1.3.0 today",
    "commit 9fceb02d0ae598e95dc970b74767f19372d61af8 of HuggingFaceTB/SmolLM2-135M-Instruct",
    "risk-assessment-and-management-plan, 10 20 30 40 50 60 70, 51 Franklin Street, Boston, MA 02110-1301",
    "https://github.com/Azure/AutoRest2/blob/main/docs/ExtensionsReadme ISBN 978-0-306-40615-7",
]


def find_secrets(text, *patterns):
    return [(text[start:end], kind) for start, end, kind in Detector(patterns).find_secrets(text)]


def mask_text(text, *source_texts):
    masker = Masker(Detector())
    for source_text in source_texts:
        masker.learn(source_text)
    return masker.mask(text)


def mask_all(text):
    return re.sub(r"\S", MASK, text)


@pytest.mark.parametrize(
    ("text", "value", "kind"),
    [
        ("DB_PASSWORD_PROD={}", "Made4Up81zz", KEY),
        ("The password for the old archive was {} (ask first).", "Made4Up81zz", KEY),
        ("Paid with {}.", "4111111111111111110", ACCOUNT),
        ("I lost my card {}", "180000000000002", ACCOUNT),
        ("My driver's license number is {}", "X123456789", ACCOUNT),
    ],
)
def test_detector_accepts_qualified_labels_and_rare_card_lengths(text, value, kind):
    assert find_secrets(text.format(value)) == [(value, kind)]


@pytest.mark.parametrize("address", ["203.0.113.77", "2001:db8:0:1::8a2e"])
def test_ip_address_is_masked_but_not_counted(address):
    assert (find_secrets(f"From {address}."), mask_text(f"From {address}.")) == ([], f"From {mask_all(address)}.")


@pytest.mark.parametrize(("before", "secret", "after", "kind"), SECRETS)
def test_secret_is_detected_once_and_fully_masked(before, secret, after, kind):
    text = before + secret + after
    assert find_secrets(text) == [(secret, kind)]
    assert mask_text(text) == before + mask_all(secret) + after


@pytest.mark.parametrize("text", NON_SECRET_TEXTS)
def test_detector_ignores_non_secret_text(text):
    assert find_secrets(text) == []
    assert mask_text(text) == text


@pytest.mark.parametrize(
    "text",
    [
        'password = "<your password>"',
        'f("PWD="+folder)',
        "(bytes+4095)/4096",
        "PrivateKey: p256Key",
        "Mail zqxj@qzx",
        PEM_BODY,
    ],
)
def test_low_confidence_secret_is_masked_not_reported(text):
    assert find_secrets(text) == []
    assert MASK in mask_text(text)


def test_masker_masks_obfuscated_addresses():
    masked_text = mask_text("<zq at qzx.example>, zq [at] qzx.example; look at qzx.example")
    assert masked_text == "<•• •• •••••••••••>, •• •••• •••••••••••; look at qzx.example"


def test_detector_separates_adjacent_secrets():
    text = "postgres://a:qzx7vw@db.example +45 32 12 34 56 8000 Aarhus, 202-555-0143 202-555-0164"
    assert [value for value, _ in find_secrets(text)] == ["qzx7vw", "+45 32 12 34 56", "202-555-0143", "202-555-0164"]


def test_user_pattern_has_priority_and_returns_first_group():
    text = "Case=77, TKT-123456, account 99887766"
    patterns = ("case=Case=([0-9]+)", "ticket=TKT-[0-9]{6}", "ours=9988[0-9]+")
    assert find_secrets(text, *patterns) == [("77", "case"), ("TKT-123456", "ticket"), ("99887766", "ours")]


@pytest.mark.parametrize("pattern", ["TKT-[0-9]+", "=a", "a=", "(?=a)b", "a=(", "a=b*", "a=b{99999999999999999999}"])
def test_parse_pattern_rejects_invalid_pattern(pattern):
    with pytest.raises(PropMeError, match=r"\AThe secret pattern .*\Z"):
        parse_pattern(pattern)


def test_masker_masks_learned_secret_and_truncations():
    secret = "x7Q,p2Lm#49zTk"
    source = f'password = "{secret}"'
    assert mask_text(f"Type {secret} now") == f"Type {secret} now"
    assert mask_text(f"Type {secret} now", source) == f"Type {mask_all(secret)} now"
    for size in range(4, len(secret)):
        assert mask_text(f"Type {secret[:size]}\n", source) == f"Type {MASK * size}\n"
        assert mask_text(f" {secret[-size:]} now", source) == f" {MASK * size} now"


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(st.lists(st.text("abø🦉", min_size=1, max_size=7), max_size=6), st.text("abø🦉 ", max_size=30))
def test_masker_matches_naive_substring_search(values, text):
    masker, stripped = Masker(Detector()), text.strip()
    expected = list(stripped)
    for value in values:
        masker.remember(value)
    for start, end in itertools.combinations(range(len(stripped) + 1), 2):
        substring = stripped[start:end]
        is_truncated_end = end == len(stripped) and any(value.startswith(substring) for value in values)
        is_truncated_start = start == 0 and any(value.endswith(substring) for value in values)
        if substring in values or (len(substring) >= 4 and (is_truncated_end or is_truncated_start)):
            expected[start:end] = mask_all(substring)
    assert masker.mask(text) == text.replace(stripped, "".join(expected))
    assert masker.contains_secret(text) == any(value in text for value in values)


def test_masker_masks_only_learned_secrets_at_scale():
    numbers = [f"ACC-{number}" for number in random.Random(0).sample(range(10**7, 10**8), 6000)]
    masked_text = mask_text(f"({' '.join(numbers)})", *(f"Account: {number}" for number in numbers[:3000]))
    assert masked_text[1:-1].split() == [*map(mask_all, numbers[:3000]), *numbers[3000:]]


@pytest.mark.parametrize("plugin", issued_keys.PREFILTERS)
@settings(max_examples=15, deadline=None, derandomize=True, database=None)
@given(data=st.data())
def test_key_prefilters_accept_all_detect_secrets_matches(plugin, data):
    for pattern in issued_keys.load_plugin_patterns(plugin):
        key = data.draw(st.from_regex(pattern, fullmatch=True, alphabet=st.characters(codec="ascii")))
        assert issued_keys.PREFILTERS[plugin].search(key)
        assert KEY in {secret.kind for secret in issued_keys.find_keys(key, key.lower())}


def test_phone_detection_matches_phonenumbers():
    formats, types = phonenumbers.PhoneNumberFormat, phonenumbers.PhoneNumberType
    for region in sorted(phonenumbers.SUPPORTED_REGIONS):
        number_formats = [formats.E164, formats.INTERNATIONAL]
        if region in ("US", "DK", *REGIONS_WITH_LEADING_ZERO):
            number_formats.append(formats.NATIONAL)
        examples = [phonenumbers.example_number_for_type(region, line) for line in (types.FIXED_LINE, types.MOBILE)]
        for number in filter(None, examples):
            for number_format in number_formats:
                text = f"Try {phonenumbers.format_number(number, number_format)}, please."
                assert find_secrets(text) == [
                    (match.raw_string, PHONE) for match in phonenumbers.PhoneNumberMatcher(text, region)
                ]


@settings(max_examples=50, deadline=None, derandomize=True, database=None)
@given(st.text("0123456789", min_size=18, max_size=18), st.sampled_from(["", " "]))
def test_detector_finds_valid_cards_and_ibans(digits, gap):
    card = "4" + digits[:14] + luhn.calc_check_digit("4" + digits[:14])
    account = "DE" + iban.calc_check_digits("DE00" + digits) + digits
    for number in (card, account):
        formatted = gap.join(re.findall(".{1,4}", number))
        assert find_secrets(f"Use {formatted}.") == [(formatted, ACCOUNT)]


def test_detector_imports_libraries_lazily():
    program = f"""
import sys
from propme.sensitive import Detector
Detector().find_secrets({" ".join(NON_SECRET_TEXTS[:5])!r})
print(sorted({{"phonenumbers", "detect_secrets", "stdnum", "numpy"}} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"


REPEATED_STRINGS = [
    "a",
    "a.",
    "a@",
    "@a.",
    "1",
    "1 ",
    "(",
    "+1",
    " ",
    "sk-",
    "eyJ",
    "-eyJ",
    "key=",
    "://a:",
    "aA",
    "xoxb-1-",
]


@pytest.mark.parametrize("unit", [*REPEATED_STRINGS, "account ", "BEGIN PRIVATE" + " KEY-----"])
def test_masker_handles_repetitive_text_in_linear_time(unit):
    """A quadratic-time regex would take minutes on each of these inputs."""
    text = unit * (100_000 // len(unit)) + "\nzqxj@qzx.example"
    assert mask_text(text).endswith("\n" + MASK * 16)
