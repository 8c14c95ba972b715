"""Which texts are known to be harmless, which names are those of credentials, and what stands in for the rest."""

import re

from featstats_pl.base.digests import digest

MASK = "***"
MASKED = re.compile(r"\*\*\*[0-9a-f]{16}")
CREDENTIAL_FLAG = re.compile(r"-[uU]|--(?:proxy-)?user|--[\w-]{0,30}(?:pass(?:word)?|token|bearer|cookie|secret)")

_CREDENTIAL = re.compile(r"secret|passw(or)?d|passphrase|credential|authorization|(^|_)(pwd|pw|pin|passcode)$")
_CREDENTIAL_IF_TEXT = re.compile(
    r"(token|(api|access|private|license|account|subscription|app)_?key|(^|_)(auth|pass|cookies?|login|bearer))(_?id)?$"
)
_OF_A_VOCABULARY = re.compile(r"(^|_)(bos|eos|sos|pad|unk|blank|mask|sep|cls|start|end|sil)_token(_?id)?$")
# Arguments that name a place, a class or a part of the data.
_HARMLESS_NAME = re.compile(
    r"(^|_)(path|dir|folder|root|file|filename|manifest|model|model_name|model_id|checkpoint|ckpt|bundle|dataset|target"
    r"|split|subset|lang|language|layer|column|revision|version|dtype|device|preset)s?_?$"
)
_PATH = re.compile(r"[\w ./~*?{},+:\[\]-]+")
_DATA_SUFFIX = re.compile(
    r"\.(tar|tgz|gz|bz2|xz|zst|zip|wav|flac|mp3|ogg|opus|m4a|mp4|aac|webm|mkv|sph|wv[12]|pcm|raw|parquet|arrow|ark|scp"
    r"|jsonl?|[ct]sv|txt|ya?ml|np[yz]|h5|pth?|ckpt|safetensors|model|py|sh)$",
    re.IGNORECASE,
)
# Words as people write them, short numbers and abbreviations, and the likes of float32. Keys and tokens are none.
_PLAIN_WORD = re.compile(r"[A-Za-z][a-z]{0,13}|([A-Z][a-z]{2,11}){2,4}|[A-Z]{1,4}|[a-z]{0,5}\d{1,2}|\d{1,5}[a-z]{0,3}")


def masked(*parts: object) -> str:
    return MASK + digest(*parts)[:16]


def names_credential(name: str, *, is_number: bool = False) -> bool:
    """As `hf_token`, `dbPassword` and `X-Api-Key` do."""
    name = re.sub("(?<=[a-z])(?=[A-Z])|-", "_", name).lower()
    if _OF_A_VOCABULARY.search(name):
        return False
    return bool(_CREDENTIAL.search(name) or (not is_number and _CREDENTIAL_IF_TEXT.search(name)))


def is_plain(text: str) -> bool:
    """Ordinary words, and nothing like user:password or name=value."""
    if re.search(r"[=@]|\w:\w", text):
        return False
    return all(_PLAIN_WORD.fullmatch(word) for word in re.findall("[A-Za-z0-9]+", text))


def is_data_file(text: str) -> bool:
    return bool(_PATH.fullmatch(text) and _DATA_SUFFIX.search(text)) and ":" not in text


def is_harmless_argument(name: str, text: str) -> bool:
    if MASKED.fullmatch(text) or is_data_file(text):
        return True
    if "://" in text:
        return False
    if _PATH.fullmatch(text) and (_HARMLESS_NAME.search(name.lower()) or re.match(r"(~|\.{0,2})/[a-z_]+/", text)):
        return True
    return is_plain(text) and not any(map(names_credential, re.findall(r"[\w-]+(?=:? )", text)))
