"""What the name of a column in a table of runs says that it holds."""

import re

SUMMARY = re.compile(r"((grand )?total|sum|mean|average|avg|median):?", re.I)

# These match a name's words, in lower case and joined by underscores. Any may follow a path such as `eval/`.
_LOSS = re.compile(r".*(loss(es)?|bpb|ppl|perplexity|(?<![a-z])(bpc|nll|cross_entropy))(?![a-z]).*")
_TRAINING_LOSS = re.compile(r"train(ing)?_(ce_)?(loss|ppl|perplexity)")
_ACCURACY = re.compile(r"(.*_)?(acc|accuracy|f1|em|exact_match|pass(_at)?_\d+|bleu|win_rate)(_.*)?")
_SCALE = re.compile(
    r"model(_(name|size|type|id|scale))?|size|scale|arch(itecture)?|(\w+_)?param(eter)?s?(_(count|[mb]))?"
    r"|(n_|num_)?(hidden_)?layers?|depth|width|d_model|n_embd|hidden_(size|dim)"
    r"|((n|num|total|train|training|trained|seen|max|global)_)*(tokens|steps?|iters|flops)(_(seen|[mb]))?"
    r"|(token_)?budget|compute"
)
_SETTING = re.compile(
    r"(\w+_)?(lr|seed|steps?|epochs?|time|timestamp|runtime|duration|date|seconds?|secs?|minutes|hours|flos)"
    r"(_(s|sec|min|h))?|learning_?rate|weight_?decay|(\w+_)?batch_?size|wall_?(time|clock)\w*|elapsed\w*"
    r"|throughput|tokens_s|mfu|grad_norm|dropout|(n_|num_)?gpus|seq_len(gth)?|vocab_size"
)


def is_loss(name: str) -> bool:
    return bool(_LOSS.fullmatch(_words(name)))


def is_training_loss(name: str) -> bool:
    return bool(_TRAINING_LOSS.fullmatch(_words(name)))


def is_accuracy(name: str) -> bool:
    return bool(_ACCURACY.fullmatch(_words(name))) and not is_loss(name)


def is_scale(name: str) -> bool:
    """The model, its size, or how long it was trained."""
    return bool(_SCALE.fullmatch(_last_part(name)))


def is_setting(name: str) -> bool:
    """Something about the run that is neither a weight nor a result, such as its seed or its run time."""
    readings = (_words(name), _last_part(name))
    return (is_scale(name) or any(map(_SETTING.fullmatch, readings))) and not is_loss(name)


def _last_part(name: str) -> str:
    return _words(re.split(r"[/.]", name)[-1])


def _words(name: str) -> str:
    """`eval/ValLoss (nats)` gives `eval_val_loss_nats`."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    return "_".join(re.findall(r"[^\W_]+", spaced.lower()))
