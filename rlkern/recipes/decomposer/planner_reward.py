"""DecomposeR's reward for a plan. docs/methods.md has the formulas."""

from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import NamedTuple

from rlkern.recipes.decomposer.similarity import Embed, Rubric, Similarity, rubric_mean
from rlkern.rewards.plans import Plan


class PlannerTerms(NamedTuple):
    reward: float = 0.0
    valid: float = 0.0
    coverage: float = 0.0
    search: float = 0.0
    query_coverage: float = 0.0
    query_diversity: float = 0.0
    expressiveness: float = 0.0
    synthesis: float = 0.0
    cross: float = 0.0
    search_breadth: float = 0.0


def _saturating(count: int) -> float:
    return 1 - 1 / max(count, 1)


def _texts(plan: Plan) -> tuple[list[str], list[str], list[str]]:
    """The queries, the other texts that can cover a rubric, and a text for each branch."""
    others = [node.need for node in plan.nodes if node is not plan.answer]
    others += [" ".join(node.key_points) for node in plan.aggregates]
    branches = [" ".join((node.need, *node.key_points)) for node in plan.branches]
    return [node.query for node in plan.searches], others, branches


def _cross(plan: Plan) -> float:
    shared = [plan.child_counts[node.id] >= 2 for node in plan.searches]
    merging = [len(plan.parents[node.id]) >= 2 for node in plan.aggregates]
    return (fmean(shared) + fmean(merging or [0])) / 2


def _terms(plan: Plan, rubrics: Sequence[Rubric], sim: Similarity) -> PlannerTerms:
    def covered(texts: list[str]) -> float:
        best = sim([rubric.description for rubric in rubrics], texts).amax(1)
        return rubric_mean(rubrics, best.tolist())

    queries, others, branches = _texts(plan)
    coverage, query_coverage = covered(queries + others), covered(queries)
    query_diversity = sim.diversity(queries)
    search = 0.5 * query_coverage + 0.5 * query_diversity
    synthesis = _saturating(len(branches)) * sim.diversity(branches)
    cross, breadth = _cross(plan), _saturating(len(queries))
    expressiveness = 0.4 * synthesis + 0.4 * cross + 0.2 * breadth
    return PlannerTerms(
        reward=0.4 * coverage + 0.3 * search + 0.3 * expressiveness,
        valid=1.0,
        coverage=coverage,
        search=search,
        query_coverage=query_coverage,
        query_diversity=query_diversity,
        expressiveness=expressiveness,
        synthesis=synthesis,
        cross=cross,
        search_breadth=breadth,
    )


def planner_rewards(
    plans: Sequence[Plan | None], rubrics: Sequence[Sequence[Rubric]], embed: Embed
) -> list[PlannerTerms]:
    """Each plan has one or more rubrics. An invalid plan is None, and scores 0 in every term."""
    pairs = list(zip(plans, rubrics, strict=True))

    def texts() -> Iterator[str]:
        for plan, criteria in pairs:
            if plan:
                yield from (rubric.description for rubric in criteria)
                yield from (text for group in _texts(plan) for text in group)

    sim = Similarity(embed, texts())
    return [_terms(plan, criteria, sim) if plan else PlannerTerms() for plan, criteria in pairs]
