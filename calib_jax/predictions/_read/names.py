"""What the name of a column or an array says. The patterns take a `name_key`."""

import re

from calib_jax._core.tables import name_key

INDEX = re.compile(r"|x|index|idx|level_0|row|row_?(number|num|names?)|unnamed:_\d+|#|no|nr")
ID = re.compile(
    r"(.*_)?(id|uid|uuid)|(image|patient|case|sample|subject|lesion|row)(id)?|(image|file|img)_?(name|path)|file|path|img"
)
CASE_ID = re.compile(r"(image|img|case|sample|file)_?(id|name|path)?|id|path")
_NUMBER = r"_?(id|uid|uuid|no|nr|num|number|code|key|idx|index|name|barcode)"
PERSON = re.compile(
    rf"(.*_)?((patient|participant|person|individual|donor)({_NUMBER})?|(subject|subj|pat|pt){_NUMBER}|mrn|pid|eid)"
    r"|u?subjid"
)
# A case, or a kind of case: the values must tell.
CASE = re.compile(
    r"(.*_)?(subject|subj|lesion|case|record|encounter|admission|accession|exam|specimen|slide|sample|image|img|file|"
    rf"question|doc|user|customer|animal)({_NUMBER})?|(study_?instance|row){_NUMBER}"
)
NOT_A_CASE = re.compile(
    r"(.*_)?(site|cent(er|re)|hospital|clinic|ward|unit|region|country|scanner|device|camera|reader|rater|annotator|"
    r"doctor|batch|fold|split|class|label|category|target|pred|prediction|diagnosis|dx|sex|gender|age|race|group|"
    r"cohort|arm|type|source|dataset|task|experiment|model|member|network|run|seed|view|checkpoint)_id"
)
MEMBER = re.compile(r"(model|member|network|net|run|seed|fold|view|checkpoint)(_(id|name|number|index))?")
METADATA = re.compile(r"|index|unnamed:_\d+|(.*_)?id|fold|split|seed|epoch|age|weight|group|site")
PREDICTION = re.compile(r"pred(icted|iction)?(_class|_label)?|y_pred")
PREDICTED_CLASS = re.compile(
    r"(y_?)?(pred(s|icted|ictions?)?|hat|top_?1?)(_?(class|label))?|(class|label)_pred(icted)?"
)
CONFIDENCE = re.compile(r"conf(idence)?(_score)?|(max|top)_?1?_?(p|prob|proba|probability|score|softmax)|p_?max")
LONE_SCORE = re.compile(r"(y_)?(score|logits?|probs?|proba|probability|p|z|log_odds|risk)")
# Names that say "score" but nothing about a class.
ANY_SCORE = re.compile(
    r"((y|model|raw|pred|predicted|prediction|class|positive|pos)_?)*"
    r"(scores?|logits?|probs?|probas?|probabilit(y|ies)|p|z|log_odds|risk|preds?|predicted|predictions?|hat|outputs?|softmax)"
    r"(_(1|pos|positive))?"
)
TRUTH = re.compile(
    r"(y_?)?(true|truth|actual|gt|gold|ground_?truth|targets?)(_?(y|class|labels?|value))?|y_?(test|val)|"
    r"(class|label)_(true|gt)"
)
MAYBE_TRUTH = re.compile(r"y|outcome|observed|obs|reference|class|category|diagnosis|dx|status")
UNKNOWN = re.compile(
    r"-\d+|-+|\?+|999+|(pending|awaiting|unknown|uncertain|unlabel|indeterminate|inconclusive|missing).*|"
    r"unk|unsure|unclear|unread|ungrad\w+|unverified|unconfirmed|undetermined|equivocal|tb[acd]|to_?do|n/?a|null|nil|"
    r"(not|no)_(done|known|read|available|biops\w+|result|label\w*|data|follow_?up)|lost.*|exclude.*|ignore.*|skip.*"
)
LOGARITHM = re.compile(r"(.*_)?(log|ln)(?P<base>2|10)?_?(p|probs?|probas?|probability|probabilities)(_.*|\d|\(.*)?")
PERCENT = re.compile(r"(?i)[ _(\[]*(in )?(%|(?<![a-z])(percent(age)?|pct)(?![a-z]))[)\] _]*")

_LABEL_WORD = re.compile(r"y|labels?|targets?|true|truth|gt|gold|actual|has|is|present")
_NOT_AFTER_A_SIGN = r"(?<!^-)(?<![ _.:(\[]-(?=\d))"  # p_-1 is the class -1, but p-1 is the class 1
_PREFIXED = re.compile(
    r"(?i)\.?(logits?|log_?p(?:robs?)?|probs?|probas?|probability|probabilities|pred|scores?|class|output|p|z)"
    rf"[ _.:(\[-]+{_NOT_AFTER_A_SIGN}(.+?)[)\]]?"
)
_NUMBERED = re.compile(rf"(\D*?)[ _.-]*{_NOT_AFTER_A_SIGN}(-?\d+)")


def finding_of(column: str) -> str:
    """What is left of "p_edema", "edema_logit" or "has edema" without the words for a score or a label."""
    words = name_key(without_percent(column)).split("_")
    return "_".join(word for word in words if not (ANY_SCORE.fullmatch(word) or _LABEL_WORD.fullmatch(word)))


def without_percent(column: str) -> str:
    return PERCENT.sub("", column) or column


def split_name(column: str) -> tuple[str, str]:
    """("logit", "cat") for "logit_cat", ("v", "3") for "V3", and ("", name) for a plain name."""
    column = without_percent(column)
    match = _PREFIXED.fullmatch(column) or _NUMBERED.fullmatch(column)
    return (match[1].casefold(), match[2]) if match else ("", column)
