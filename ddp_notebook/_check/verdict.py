"""One transport's findings and tree: survey, graph, blame, advice."""

import dataclasses
import types
from typing import Any, NamedTuple

from ddp_notebook._check import advice, tree
from ddp_notebook._check.blame import causes, culprits, grouping
from ddp_notebook._check.blame.culprits import Culprit
from ddp_notebook._check.blame.graph import Graph, GraphNode
from ddp_notebook._check.child.watch import Watch
from ddp_notebook._check.survey import SendFault, Survey
from ddp_notebook._check.transports import cloud
from ddp_notebook._check.transports.base import Transport
from ddp_notebook._findings import Finding
from ddp_notebook._results.report import Status, Tree

_DRAWN_PER_FINDING = 30
_MOST_FINDINGS = 100
_ALIVE: list[Survey] = []  # in the child, until it exits: freeing a copy would run its __del__


class TransportResult(NamedTuple):
    findings: list[Finding]
    tree: Tree
    notes: list[str]
    culprits: list[list[int]]  # of each finding, by id, which is the same in each of the check's children


def reach(obj: object, name: str, transport: type[Transport], kernel_state: Any, watch: Watch) -> TransportResult:
    survey = Survey(obj, watch)
    if watch.isolated:
        _ALIVE.append(survey)
    transport(survey).run(kernel_state)
    return _judge(survey, name, transport)


def undecided(obj: object, name: str, transport: type[Transport], reason: str) -> TransportResult:
    survey = Survey(obj, Watch(0, {}, isolated=False))
    survey.overall.append(SendFault("no-answer", reason))
    return _judge(survey, name, transport)


def _judge(survey: Survey, name: str, transport: type[Transport]) -> TransportResult:
    graph = Graph(survey, name)
    groups = [*grouping.group(culprits.culprits(graph)), *grouping.exceeded_limits(graph)]
    groups += [_of_the_whole(graph, fault) for fault in dict.fromkeys(survey.overall)]
    groups += _without_a_path(graph, groups)
    groups.sort(key=lambda members: members[0].kind in causes.WARNINGS)
    if len(groups) > _MOST_FINDINGS:
        survey.note(f"{len(groups) - _MOST_FINDINGS:,} more things to change under {transport.name} are not listed.")
    findings = []
    marks: dict[GraphNode, tree.Mark] = {}
    for number, members in enumerate(groups[:_MOST_FINDINGS]):
        by_value = _cloudpickle_sends(members, survey, transport)
        paths = grouping.paths(members)
        finding = advice.finding(advice.Case(members, paths, transport, by_value))
        findings.append(dataclasses.replace(finding, transports=(transport.name,)))
        for culprit in members[:_DRAWN_PER_FINDING]:
            mark = tree.Mark(_status(culprit, by_value), culprit.fault.error, number)
            if marks.setdefault(culprit.target, mark).status == "cloudpickle-only" and mark.status == "culprit":
                marks[culprit.target] = mark
    ids = [[id(each.target.obj) for each in members[:_DRAWN_PER_FINDING]] for members in groups[:_MOST_FINDINGS]]
    return TransportResult(findings, tree.build(graph, transport.name, marks), survey.notes, ids)


def _of_the_whole(graph: Graph, fault: SendFault) -> list[Culprit]:
    return [Culprit(graph.root, graph.root, fault, causes.kind_of(graph.root.obj, fault))]


def _without_a_path(graph: Graph, groups: list[list[Culprit]]) -> list[list[Culprit]]:
    """A fault that no path leads to must still not pass as fine."""
    if any(members[0].kind not in causes.WARNINGS for members in groups):
        return []
    visits = graph.survey.visits
    lost = [visit.fault for key, visit in visits.items() if visit.fault and key not in graph.places]
    lost = [fault for fault in lost if fault.cause not in causes.WARNINGS]
    return [_of_the_whole(graph, fault) for fault in lost[:1]]


def _cloudpickle_sends(members: list[Culprit], survey: Survey, transport: type[Transport]) -> bool:
    first = members[0]
    is_module = first.kind == "unpicklable" and type(first.target.obj) is types.ModuleType
    if transport.sends_code or not (first.kind in causes.BY_NAME or is_module):
        return False
    return cloud.Cloudpickle.passes([culprit.source.obj for culprit in members[:_DRAWN_PER_FINDING]], survey)


def _status(culprit: Culprit, by_value: bool) -> Status:
    if culprit.kind in causes.UNDECIDED:
        return "undecided"
    if culprit.kind in causes.WARNINGS:
        return "warning"
    return "cloudpickle-only" if by_value else "culprit"
