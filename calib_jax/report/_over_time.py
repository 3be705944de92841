"""The plots of a monitor's page."""

import textwrap
from typing import Any

import numpy as np
from matplotlib import dates
from matplotlib.ticker import PercentFormatter

from calib_jax.plots._figures import panels
from calib_jax.report._pictures import COLOURS, DASHES, GUIDE, address

_ALARM: dict[str, Any] = {"color": "#c53030", "linewidth": 1.2}
_MOST_PROMISES = 4


def evidence(summary: dict[str, Any]) -> str:
    """Of the checks that came nearest to an alarm."""
    figure, ((ax,),) = panels(1, 1, width=8.8, height=3.4)
    checks, times = summary["evidence"]["checks"], _times(summary["evidence"]["dates"])
    shown = sorted(checks, key=lambda name: -max(checks[name]))[: len(COLOURS)]
    for name, colour, dashes in zip(shown, COLOURS, DASHES, strict=False):
        ax.plot(times, np.minimum(checks[name], 1e3), color=colour, linestyle=dashes, label=_label(name, 45))
    ax.axhline(1, linestyle=":", label="the level that raises an alarm", **_ALARM)
    ax.set(yscale="log", ylabel="Evidence of a fault", ylim=(None, 2e3))
    figure.legend(loc="outside upper center", ncols=3, frameon=False, fontsize="small")
    _with_dates(ax, summary)
    return address(figure)


def rates(summary: dict[str, Any]) -> str:
    """A panel for each promise, and for what was predicted."""
    names = list(dict.fromkeys(name for period in summary["rates"] for name in period["rates"]))
    promises = [name for name in names if name in summary["evidence"]["checks"]]
    promises = sorted(promises, key=lambda name: -max(summary["evidence"]["checks"][name]))[:_MOST_PROMISES]
    names = promises + [name for name in names if name not in summary["evidence"]["checks"]]
    figure, axes = panels(len(names), 1, width=8.8, height=1.8, sharex=True)
    for ax, name in zip(axes[:, 0], names, strict=True):
        periods = [period for period in summary["rates"] if name in period["rates"]]
        times, rows = _times([period["date"] for period in periods]), [period["rates"][name] for period in periods]
        ax.vlines(times, *np.transpose([row["interval"] for row in rows]), color=COLOURS[0], alpha=0.45)
        ax.plot(times, [row["observed"] for row in rows], "o", color=COLOURS[0], markersize=4, label="observed")
        label = "allowed" if name in promises else "predicted"
        ax.plot(times, [row["expected"] for row in rows], "_-", color=COLOURS[1], label=label)
        title = f"Failures of the promised {name}" if name in promises else f"The share of {name}"
        ax.set_title(_label(title, 110), loc="left", fontsize="medium")
        ax.yaxis.set_major_formatter(PercentFormatter(1))
        ax.legend(frameon=False, fontsize="small", loc="center left", bbox_to_anchor=(1, 0.5))
        _with_dates(ax, summary)
    return address(figure)


def drift(summary: dict[str, Any]) -> str:
    figure, ((ax,),) = panels(1, 1, width=8.8, height=2.2)
    periods = summary["drift"]
    distances = [period["statistic"] / period["limit"] for period in periods]
    ax.plot(_times([period["date"] for period in periods]), distances, "o-", color=COLOURS[0], markersize=4)
    ax.axhline(1, linestyle=":", label="the most that chance usually gives", **GUIDE)
    ax.set(ylabel="Change of pattern", ylim=(0, 1.25 * max(1, *distances)))
    ax.legend(frameon=False, fontsize="small", loc="upper left")
    _with_dates(ax, summary)
    return address(figure)


def _times(texts: list[str]) -> np.ndarray:
    return np.array(texts, "datetime64[s]")


def _label(text: str, width: int) -> str:
    return textwrap.fill("".join(filter(str.isprintable, text)), width, max_lines=2).replace("$", r"\$")


def _with_dates(ax: Any, summary: dict[str, Any]) -> None:
    for alarm in summary["alarms"][:1]:
        ax.axvline(_times([alarm["date"]])[0], **_ALARM)
    ax.xaxis.set_major_formatter(dates.ConciseDateFormatter(ax.xaxis.get_major_locator()))
