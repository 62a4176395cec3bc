"""Expands `decode.search: auto` into the settings that it implies."""

from voxmake.config.merge import NestedDict, merge_nested

# Tuning starts from these weights.
DECODE_DEFAULTS = {"tune": True, "beam": 96, "ngram_weight": 0.6, "length_bonus": 1.0, "word_bonus": 1.0}


def expand_auto_search(recipe: NestedDict) -> NestedDict:
    """Add an n-gram and tuning to an unvalidated recipe, unless its own keys exclude them.

    A recipe that is not tuned gets prefix search if it names a language model, and otherwise greedy search.
    """
    decode, lm = recipe.get("decode"), recipe.get("lm", {})
    if not (isinstance(decode, dict) and isinstance(lm, dict) and decode.get("search") == "auto"):
        return recipe
    can_tune = (
        recipe.get("train", {}) is not None and recipe.get("tasks") is None and decode.get("tune", True)
    )
    if can_tune and lm.get("transformer") is None:
        lm = {"ngram": {}} | lm
    if isinstance(ngram := lm.get("ngram"), dict) and not ngram.get("arpa"):
        lm = merge_nested({"ngram": {"unit": "auto"}}, lm)
    if ngram is None and lm.get("transformer") is None:
        decode = decode | {"search": "greedy"}
    elif can_tune:
        decode = DECODE_DEFAULTS | decode
    else:
        decode = decode | {"search": "prefix"}
    return recipe | {"decode": decode, "lm": lm}
