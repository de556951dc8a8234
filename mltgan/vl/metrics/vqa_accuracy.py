"""The official VQA accuracy (Antol et al. 2015), hand-written because its reference is a script, not a package."""

import re
from collections.abc import Sequence

PUNCTUATION = ';/[]"{}()=+\\_-><@`,?!'
ARTICLES = ("a", "an", "the")
NUMBER_WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")
CONTRACTIONS = (
    "ain't aren't can't could've couldn't didn't doesn't don't hadn't hasn't haven't he'd he's how'd how'll how's "
    "isn't it'd it'll ma'am might've mightn't must've mustn't needn't o'clock shan't should've shouldn't that's "
    "there's they'd they'll they're they've wasn't we've weren't what'll what're what's what've when's where'd "
    "where's who'd who'll who's who've why's won't would've wouldn't y'all you'd you'll you're you've"
)
WORD_REPLACEMENTS = {
    **{contraction.replace("'", ""): contraction for contraction in CONTRACTIONS.split()},
    **{word: str(value) for value, word in enumerate(NUMBER_WORDS)},
    "none": "0",
}
MATCHES_FOR_FULL_CREDIT = 3


def normalize_answer(answer: str) -> str:
    """Lowercase `answer`, remove punctuation and articles, write numbers as digits, and restore apostrophes."""
    has_thousands_separator = re.search(r"\d,\d", answer) is not None
    text = answer
    for character in PUNCTUATION:
        is_next_to_space = f"{character} " in answer or f" {character}" in answer
        replacement = "" if has_thousands_separator or is_next_to_space else " "
        text = text.replace(character, replacement)
    text = re.sub(r"\.(?!\d)", "", text)  # Decimal points stay.
    words = [WORD_REPLACEMENTS.get(word, word) for word in text.lower().split() if word not in ARTICLES]
    return " ".join(words)


def compute_vqa_accuracy(prediction: str, answers: Sequence[str]) -> float:
    """Return min(1, matches / 3), averaged over the leave-one-out subsets of the reference `answers`.

    With 3 answers or fewer, return 1 if `prediction` matches any of them, and 0 otherwise.
    """
    prediction = _strip_whitespace(prediction)
    answers = [_strip_whitespace(answer) for answer in answers]
    # The official script normalizes only if the reference answers differ.
    if len(set(answers)) > 1:
        prediction = normalize_answer(prediction)
        answers = [normalize_answer(answer) for answer in answers]
    match_count = answers.count(prediction)
    if len(answers) <= MATCHES_FOR_FULL_CREDIT:
        return float(match_count > 0)
    subset_accuracies = []
    for excluded_answer in answers:
        subset_match_count = match_count - 1 if excluded_answer == prediction else match_count
        subset_accuracies.append(min(1, subset_match_count / MATCHES_FOR_FULL_CREDIT))
    return sum(subset_accuracies) / len(answers)


def _strip_whitespace(answer: str) -> str:
    return re.sub(r"[\t\n]", " ", answer).strip()
