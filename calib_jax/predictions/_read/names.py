"""What the name of a column or an array says. The patterns take a `name_key`."""

import re

from calib_jax._core.tables import name_key

INDEX = re.compile(r"|x|index|idx|level_0|row|row_?(number|num|names?)|unnamed:_\d+|#|no|nr")
_NUMBER = r"_?(id|uid|uuid|no|nr|nbr|num|number|#|code|key|idx|index|name|barcode|identifier|ref|hash|pseudonym)"
_FILE = r"(image|img|file|f|slide|scan)_?(name|path)|file|path|img|url"
PERSON = re.compile(
    rf"(.*_)?((patient|participant|person|individual|donor)({_NUMBER})*|(subject|subj|pat|pt|nhs){_NUMBER}|mrn|pid|eid)"
    r"|u?subjid|rid"
)
# A case, or a kind of case: the values must tell.
CASE = re.compile(
    r"(.*_)?(subject|subj|lesion|nodule|tumou?r|case|record|encounter|admission|accession|exam|scan|specimen|biopsy|"
    rf"slide|sample|example|image|img|file|question|doc|document|user|customer|animal)({_NUMBER})*|{_FILE}|"
    rf"((study|series|sop)_?instance|row|stay|hadm|item){_NUMBER}"
)
ID = re.compile(rf"(.*_)?(id|uid|uuid|guid|identifier)|image|patient|case|sample|subject|lesion|row|key|name|{_FILE}")
NOT_A_CASE = re.compile(
    r"(.*_)?(site|cent(er|re)|hospital|clinic|ward|unit|region|country|scanner|device|camera|reader|rater|annotator|"
    r"doctor|batch|fold|split|class|label|category|target|pred|prediction|diagnosis|dx|sex|gender|age|race|group|"
    r"cohort|arm|type|source|dataset|task|experiment|model|member|network|run|seed|view|checkpoint)_?id"
)
MEMBER = re.compile(
    r"(ensemble_|cv_|mc_|random_)?(model|member|network|net|estimator|run|seed|fold|checkpoint|repeat|draw)"
    rf"({_NUMBER})?|ensemble"
)
_METADATA = re.compile(r"|index|unnamed:_\d+|(.*_)?id|fold|split|seed|epoch|age|weights?|group|site")
_WEIGHT = r"(weights?|wts?|wgts?|wght|w)"
_DESIGN = r"(sampl(e|ing)|samp|survey|design|selection|inclusion|label(l?ing)?|verification|prob(ability)?|ips?|p)"
ANY_WEIGHT = re.compile(rf"(.*_)?{_WEIGHT}")
SAMPLING_WEIGHT = re.compile(
    rf"(.*_)?({_DESIGN}_?{_WEIGHT}|{_WEIGHT}_?(sampling|survey|design)|s?ip[tcs]?w|"
    r"inv(erse)?_?(prob(ability)?|propensity))(_.*)?"
)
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


def id_key(column: str) -> str:
    """The key of a column that may be an id: "patient_id" for "PatientIDs" and for "Patient (ID)"."""
    return name_key(re.sub(r"(?<=[a-z])(?=[A-Z])|[()\[\]]", " ", column)).removesuffix("s")


def is_metadata(column: str) -> bool:
    """Whether a column of numbers is no score by its name. "p_W" is that of the class W, and no weight."""
    is_a_weight = SAMPLING_WEIGHT.fullmatch(id_key(column)) and not split_name(column)[0]
    return bool(is_a_weight or _METADATA.fullmatch(name_key(column)))


def words_of(column: str) -> str:
    """The column's key, in which the number of "prob3" or "label3" is a word of its own."""
    return re.sub(r"^(logits?|probs?|scores?|labels?|targets?|[pyz])(\d+)$", r"\1_\2", name_key(column))


def finding_of(column: str) -> str:
    """What is left of "p_edema", "edema_logit" or "has edema" without the words for a score or a label."""
    key = re.sub(r"(^|_)(log|ln)(2|10)?_(?=p(rob\w*)?(_|$)|odds)(odds)?", r"\1", words_of(without_percent(column)))
    words = filter(None, key.split("_"))
    return "_".join(word for word in words if not (ANY_SCORE.fullmatch(word) or _LABEL_WORD.fullmatch(word)))


def without_percent(column: str) -> str:
    return PERCENT.sub("", column) or column


def split_name(column: str) -> tuple[str, str]:
    """("logit", "cat") for "logit_cat", ("v", "3") for "V3", and ("", name) for a plain name."""
    column = without_percent(column)
    match = _PREFIXED.fullmatch(column) or _NUMBERED.fullmatch(column)
    return (match[1].casefold(), match[2]) if match else ("", column)
