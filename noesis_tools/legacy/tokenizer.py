"""The text tokenization of version 0.2.0, which the vocabularies of its text models depend on."""

import math
import re
import unicodedata

from noesis_tools.legacy.model import MAX_SENTENCE_LENGTH

UNSPACED = r"\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u9fff"  # scripts such as Thai and CJK
COMBINING_MARKS = r"\u0300-\u036f\u0591-\u05c7\u064b-\u065f\u0900-\u0963\u0981-\u0dff"
LETTER = rf"[^\W{UNSPACED}]|[{COMBINING_MARKS}]"
WORD = re.compile(rf"\d+\.\d+|(?:{LETTER})+|\S")  # in an unspaced script, each character
SENTENCE_END = re.compile(r"""(?<=[.?!।؟])(?![\d.?!"')])|(?<=[.?!]["')])|(?<=。)|\n""")
CLAUSE_END = re.compile("(?<=[,;:、])")
TRANSLATION = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"", "\u00ad\u200b\u200e\u200f\ufeff")


def normalize_text(text: str) -> str:
    """Convert quotes to ASCII, delete zero-width characters, apply NFKC and fold the case."""
    return unicodedata.normalize("NFKC", text.translate(TRANSLATION)).casefold()


def split_words(text: str) -> list[str]:
    return WORD.findall(normalize_text(text))


def split_sentences(text: str) -> list[list[str]]:
    """A sentence over MAX_SENTENCE_LENGTH tokens is split into clauses, then into equal chunks."""
    sentences = []
    for sentence in SENTENCE_END.split(normalize_text(text)):
        is_too_long = len(WORD.findall(sentence)) > MAX_SENTENCE_LENGTH
        for clause in CLAUSE_END.split(sentence) if is_too_long else [sentence]:
            words = WORD.findall(clause)
            chunk_count = math.ceil(len(words) / MAX_SENTENCE_LENGTH)
            for index in range(chunk_count):
                start = len(words) * index // chunk_count
                end = len(words) * (index + 1) // chunk_count
                sentences.append(words[start:end])
    return sentences
