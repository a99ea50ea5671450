"""Detect service API keys and private keys by their format.

Only the regexes of detect-secrets are used. Its scanner, which can send a key to its issuer for verification, never
runs.
"""

import functools
import pkgutil
import re
from collections.abc import Iterator

from propme.sensitive.rules.prefilters import WORD_CHARACTERS, has_consecutive_chars
from propme.sensitive.secret import KEY, LOW_CONFIDENCE, Secret

# For each detect-secrets plugin, a cheap regex that occurs in all of the plugin's matches.
PREFILTERS = {
    "aws:AWSKeyDetector": re.compile(r"A(?:3T.|BIA|CCA|KIA|SIA)[0-9A-Z]{16}|[\"'](?i:[0-9a-z/+]{40})[\"']"),
    "discord:DiscordBotTokenDetector": re.compile(r"\.[\w-]{6}\.[\w-]{27}"),
    "github_token:GitHubTokenDetector": re.compile(r"gh[pousr]_\w{36}"),
    "gitlab_token:GitLabTokenDetector": re.compile(r"gl[a-z]{2,5}-[\w-]{20}|GR1348941"),
    "mailchimp:MailchimpDetector": re.compile(r"-us[0-9]"),
    "pypi_token:PypiTokenDetector": re.compile(r"pypi-AgE"),
    "sendgrid:SendGridDetector": re.compile(r"SG\.[\w-]{22}"),
    "slack:SlackDetector": re.compile(r"-(?<=(?i:xox).-)|\.(?i:slack\.com/services)"),
    "square_oauth:SquareOAuthDetector": re.compile(r"sq0csp-"),
    "stripe:StripeDetector": re.compile(r"k_live_"),
    "telegram_token:TelegramBotTokenDetector": re.compile(r":[\w-]{35}"),
    "twilio:TwilioKeyDetector": re.compile(r"[AS][CK][a-z0-9]{32}"),
}
# Formats that detect-secrets misses, matches only partially, or matches in quadratic time.
_EXTRA_KEY_FORMATS = re.compile(
    r"""(?<![\w-]) (?:
        AIza[\w-]{30,} | GOCSPX-[\w-]{20,}                           # Google
      | sk-(?=[\w-]{0,40}[0-9A-Z])[\w-]{20,} | [sr]k_test_\w{16,}    # OpenAI and Anthropic, Stripe
      | github_pat_\w{20,} | (?:hf|npm|gsk)_[0-9A-Za-z]{30,}         # GitHub, Hugging Face, npm, Groq
      | eyJ[\w-]{10,}+ \.[\w-]{10,}+ (?:\.[\w-]+)?                   # JSON web tokens
    )""",
    re.VERBOSE | re.ASCII,
)
_PRIVATE_KEY = re.compile(r"BEGIN [A-Z0-9 ]{0,20}PRIVATE KEY(?: BLOCK)?-----((?:[^-]|-(?!----))*+)")
# Full base64 lines, and an optional short last line.
_KEY_BODY = re.compile(r"[\w+/]{20,}+=*(?:\s+[\w+/]{20,}+=*)*+(?:\s+[\w+/]+=*(?=\s*\Z))?", re.ASCII)
_REST_OF_WORD = re.compile(r"[0-9A-Za-z]*")


def find_keys(text: str, lowercase_text: str) -> Iterator[Secret]:
    """Yield the private keys and service API keys in `text`."""
    for block in _PRIVATE_KEY.finditer(text) if "PRIVATE KEY" in text else ():
        if body := _KEY_BODY.search(text, *block.span(1)):
            yield Secret(body.start(), body.end(), KEY)
            yield Secret(block.start(1), block.end(1), LOW_CONFIDENCE)
    # Every key has 20 consecutive letters, digits, "-" or "_", except for some AWS and Slack formats.
    if (
        has_consecutive_chars(text, 20, alphabet=WORD_CHARACTERS + "\\-")
        or "aws" in lowercase_text
        or "xox" in lowercase_text
        or "slack.com" in lowercase_text
    ):
        yield from (Secret(key.start(), key.end(), KEY) for key in _EXTRA_KEY_FORMATS.finditer(text))
        for plugin, prefilter in PREFILTERS.items():
            if prefilter.search(text):
                yield from _find_plugin_matches(plugin, text)


@functools.cache
def load_plugin_patterns(plugin: str) -> list[re.Pattern[str]]:
    """Import the detect-secrets `plugin`, given as "module:Class", and return its regexes."""
    return list(pkgutil.resolve_name(f"detect_secrets.plugins.{plugin}").denylist)


def _find_plugin_matches(plugin: str, text: str) -> Iterator[Secret]:
    for pattern in load_plugin_patterns(plugin):
        for match in pattern.finditer(text):
            # The AWS secret pattern includes the label, and captures the value as group 1.
            start, end = match.span(1) if pattern.pattern.startswith("aws") else match.span()
            if not _REST_OF_WORD.fullmatch(text[start - 1 : start] or " "):
                rest = _REST_OF_WORD.match(text, end)  # Current keys are longer than some of the patterns allow.
                yield Secret(start, rest.end() if rest else end, KEY)
