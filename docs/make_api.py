"""Writes docs/api.md from the package's docstrings: `python docs/make_api.py`."""

import inspect
import re
from pathlib import Path

import numpyro_yoaso as yo

PAGE = Path(__file__).with_name("api.md")
METHODS = {
    "YOASOVI": ("fit", "run", "init", "update", "stable_update", "evaluate", "get_params"),
    "AutoMixed": ("sample_posterior", "median", "quantiles"),
}
GROUPS = {
    "Kernels": ("YOASOVI", "QMCSVI", "JamesSteinSVI", "Result", "Trace"),
    "Guide and losses": ("AutoMixed", "QMC_ELBO", "Score_ELBO"),
    "Analysis": (
        "to_arviz",
        "diagnose",
        "Diagnosis",
        "SiteReport",
        "predict",
        "plot_fit",
        "plot_sites",
    ),
}


def signature(value):
    parameters = inspect.signature(value).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    return re.sub(r"<function (\w+) at \w+>", r"\1", str(inspect.Signature(bare)))


def markdown(docstring):
    """Google-style sections as lists."""
    text = re.sub(r"\n\nExample:\n(    >>>.*)(\n    .*)*", "", docstring)
    text = re.sub(r"\n {8}", " ", text)
    text = re.sub(r"^ {4}([\w*]+): ", r"- `\1`: ", text, flags=re.M)
    text = re.sub(r"^(\w+):$", r"**\1**\n", text, flags=re.M)
    return re.sub(r"^ {4}", "", text, flags=re.M)


def entry(name, value):
    is_record = inspect.isclass(value) and (
        issubclass(value, tuple | BaseException) or name in ("Diagnosis", "SiteReport")
    )
    call = "" if is_record else f"`{name}{signature(value)}`\n\n"
    return f"### {name}\n\n{call}{markdown(inspect.getdoc(value))}\n"


def render():
    listed = {name for names in GROUPS.values() for name in names}
    rest = [name for name in yo.__all__ if name not in listed]
    parts = ["# API\n\nAll names are in `numpyro_yoaso`. `docs/make_api.py` writes this page.\n"]
    for title, names in {**GROUPS, "Distributions, errors and the rest": rest}.items():
        parts.append(f"## {title}\n")
        for name in names:
            value = getattr(yo, name)
            parts.append(entry(name, value))
            parts += [entry(f"{name}.{m}", getattr(value, m)) for m in METHODS.get(name, ())]
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(render())
