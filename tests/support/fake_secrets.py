"""Fake secrets in each supported format, as (left context, value, right context, kind)."""

import base64
import random

from propme.sensitive import ACCOUNT, EMAIL, KEY, PHONE

# All keys are fake. They are concatenated at run time so that secret scanners do not flag this file.
KEY_SUFFIX = "Zq7Vw3Xk9Jz5Qy2Wv8Kx4Zj6Qw1Yv0Xz3Kq7"
PEM_BODY = base64.encodebytes(random.Random(0).randbytes(57 * 12 + 9)).decode()
SECRETS = [
    ("Write to ", "zqxj.vwkq+zz@qzx.example", ".", EMAIL),
    ("Skriv til <", "søqzx_æø@blåqz.example", ">", EMAIL),
    ("请联系", "zqxj@qzx.example", "谢谢", EMAIL),
    ("https://a.test/?u=", "zqxj%40qzx.example", "&b", EMAIL),
    ("Ring ", "+45 32 12 34 56", " i dag", PHONE),
    ("Ring ", "32 12 34 56", " i dag", PHONE),
    ("Tlf.: ", "32123456", "", PHONE),
    ("Dial ", "(202) 555-0143", ".", PHONE),
    ("Dial ", "202.555.0143", ".", PHONE),
    ("Dial ", "1-800-555-0143", ".", PHONE),
    ("Dial ", "+1\u00a0202\u2011555\u20110143", ".", PHONE),
    ("Dial ", "415 555 0143", ".", PHONE),
    ("Row 12,", "202-555-0143", ",7", PHONE),
    ("London ", "020 7946 0958", ",", PHONE),
    ("London ", "+44 (0)20 7946 0958", ",", PHONE),
    ("Paris ", "01 99 00 43 21", ",", PHONE),
    ("id ", "AKIA" + KEY_SUFFIX[:16].upper(), " ", KEY),
    *(("use ", start + KEY_SUFFIX, " now", KEY) for start in ("sk-", "sk-ant-", "sk_live_", "ghp_", "hf_", "AIza")),
    ("use ", "xoxb-12-34-" + KEY_SUFFIX, " now", KEY),
    ("jwt ", f"eyJ{KEY_SUFFIX}.eyJ{KEY_SUFFIX}.{KEY_SUFFIX}", " ", KEY),
    ('İİ API_KEY = "', "9f8e7d6c5b4a3928", '"', KEY),
    ("Authorization: Bearer ", "9f8e7d6c5b4a3928", "\n", KEY),
    ("postgres://admin:", "qzxjvwkq", "@db/", KEY),
    ("-----BEGIN RSA PRIVATE" + " KEY-----\n", PEM_BODY.strip(), "\n-----END RSA PRIVATE KEY-----", KEY),
    ("SECRET_KEY = '", "django-insecure-k9x2m4(q8z7w1v5", "'", KEY),
    ('password = "', "Sommer2024;Aarhus!Havn", '"', KEY),
    ('password = "', "x7Q,p2Lm#49zTk", '"', KEY),
    ('os.environ["WEATHER_API_KEY"] = "', "9f8e7d6c5b4a39281706f5e4d3c2b1a0", '"', KEY),
    ('api_key: str = "', "9f8e7d6c5b4a39281706f5e4d3c2b1a0", '"', KEY),
    ('password = "', "%x7Qp2Lm", '"', KEY),
    ("Server=db;Password=", "Qzx7!vwk", ";Database=a", KEY),
    ("My password is ", "qzxjv42", ".", KEY),
    ("Ring ", "86 12 34 57", ". 8000 Aarhus C", PHONE),
    ("Ring ", "0045 33 44 55 66", ".", PHONE),
    ("Ruf ", "+49 30/12345678", " an", PHONE),
    ("Office\\n", "202-555-0164", "\\n", PHONE),
    ("Try ", "+44 7700 900123", ".", PHONE),
    ("Her account number ", "4471-9920-13", " was closed", ACCOUNT),
    ("Account: ", "ACC-48213377", "\n", ACCOUNT),
    ("**Account number:** ", "4471 9920 13", ".", ACCOUNT),
    ('{"customerId": "', "C7739104", '"}', ACCOUNT),
    ("The account number for Test Person is ", "77391046", ".", ACCOUNT),
    ("Paid with ", "4111 1111 1111 1111", ", thanks", ACCOUNT),
    ("Paid with ", "378282246310005", ".", ACCOUNT),
    ("Pay to ", "GB82 WEST 1234 5698 7654 32", " TODAY", ACCOUNT),
    ("Pay to ", "DK5000400440116243", ".", ACCOUNT),
    ("Filed as ", "536-90-4399", ".", ACCOUNT),
    ("Filed as ", "211062-5629", ".", ACCOUNT),
]
