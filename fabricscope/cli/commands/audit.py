"""`fabricscope audit`: checks of the design, the cabling and the switches' settings."""

import math
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from fabricscope.cli.input_options import InputOptions, with_input_options
from fabricscope.cli.output import Format, FormatOption, note, print_json, print_rows, say
from fabricscope.cli.planning_options import Down, Failover
from fabricscope.model.errors import InputError
from fabricscope.model.text import plural

if TYPE_CHECKING:
    from fabricscope.analytics.audit import Report, Subject

_SHOWN_A_RULE = 8
FailOn = Literal["warning", "degraded", "unknown"]


@with_input_options
def command(
    inputs: InputOptions,
    paths: Annotated[
        list[Path] | None,
        typer.Argument(metavar="[PATH]...", help="Captures and files with links or settings, such as config_db.json."),
    ] = None,
    topology: Annotated[
        str | None, typer.Option(metavar="FILE", help="The observed links, as a file or a capture; or a preset.")
    ] = None,
    store: Annotated[
        str | None, typer.Option(metavar="DIR", help="Take links, settings and port states from a store.")
    ] = None,
    intended: Annotated[str | None, typer.Option(metavar="FILE", help="The links as they were planned.")] = None,
    down: Down = None,
    oversubscription: Annotated[float, typer.Option(help="The ratio that the design allows.")] = 1.0,
    failover: Failover = "host",
    rule: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Run only this rule. Repeatable.")] = None,
    skip: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Leave this rule out. Repeatable.")] = None,
    fail_on: Annotated[
        FailOn | None, typer.Option(help="Exit with 1 on this or worse; unknown is a rule that lacks data.")
    ] = None,
    every: Annotated[bool, typer.Option("--all", help="List every finding in the table.")] = False,
    config: Annotated[Path | None, typer.Option(metavar="FILE", help="Reader settings, in YAML.")] = None,
    output: FormatOption = Format.TABLE,
) -> None:
    """Check oversubscription, symmetry, cabling, and ECN, PFC and buffer settings."""
    from fabricscope.analytics.audit import audit
    from fabricscope.analytics.capacity.settings import Routing
    from fabricscope.cli.designs import audit_subject

    if not (math.isfinite(oversubscription) and oversubscription > 0):
        raise InputError("--oversubscription is a ratio above 0: write 2:1 as 2")
    if not (paths or topology or store):
        raise InputError("say what to audit: files, --topology FILE or --store DIR")
    subject, notes = audit_subject(paths or [], topology, store, intended, inputs.load(config).readers)
    routing = Routing(failover=failover)
    subject = replace(_taken_down(subject, down or []), oversubscription=oversubscription, routing=routing)
    report = audit(subject, rule or (), skip or ())
    _print(report.model_copy(update={"notes": notes + report.notes}), every, output)
    if fail_on and (breach := _breach(report, fail_on, asked=bool(rule))):
        note(f"gate failed: {breach}")
        raise typer.Exit(1)


def _taken_down(subject: "Subject", names: list[str]) -> "Subject":
    from fabricscope.analytics.capacity.fabric import ports_named

    down = ~subject.up
    for name in names:
        down[ports_named(subject.topology, name) // 2] = True
    return replace(subject, down=down)


def _breach(report: "Report", fail_on: FailOn, asked: bool) -> str | None:
    """A gate must not open because nothing could be checked, nor because a rule that was asked for could not be."""
    bad = [one for one in report.findings if fail_on != "warning" or one.severity == "warning"]
    if bad:
        return f"{bad[0].rule} at {bad[0].place}" + (
            f", and {plural(len(bad) - 1, 'more finding')}" if len(bad) > 1 else ""
        )
    blind = [one.rule for one in report.rules if one.outcome == "not_enough_data"]
    checked = any(one.outcome in ("passed", "findings") for one in report.rules)
    if blind and (fail_on == "unknown" or asked or not checked):
        return f"not enough data for {', '.join(blind)}"
    return None


def _print(report: "Report", every: bool, output: Format) -> None:
    from fabricscope.analytics.audit import Finding

    if output is Format.JSON:
        print_json(report.model_dump())
        return
    if output is Format.CSV:
        print_rows([finding.model_dump() for finding in report.findings], output, list(Finding.model_fields))
        for result in (result for result in report.rules if result.outcome == "not_enough_data"):
            note(f"note: {result.rule} lacks data: {result.detail}")
    else:
        outcomes = Counter(result.outcome for result in report.rules)
        warnings = sum(finding.severity == "warning" for finding in report.findings)
        say(
            f"Findings: {warnings:,} warning, {len(report.findings) - warnings:,} degraded. Rules: "
            f"{outcomes['passed']} passed, {outcomes['not_enough_data']} without enough data.",
            "bold",
        )
        say()
        print_rows([result.model_dump() for result in report.rules], output)
        for result in (result for result in report.rules if result.findings):
            findings = [finding for finding in report.findings if finding.rule == result.rule]
            shown = findings if every else findings[:_SHOWN_A_RULE]
            say(f"\n{result.rule}", "bold")
            print_rows([finding.model_dump() for finding in shown], output, ["severity", "place", "expected", "found"])
            if len(findings) > len(shown):
                say(f"... and {len(findings) - len(shown):,} more; --all lists them.", "dim")
            say(" ".join(dict.fromkeys(finding.advice for finding in shown)), "italic")
    for text in report.notes:
        note(f"note: {text}")
