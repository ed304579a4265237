"""The search for the noise that spends a plan's budget. The plan itself counts what is spent."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean

from fedsim.errors import SettingsError
from fedsim.privacy.plan import Over, PrivacyPlan

Client = tuple[int, int]
"""Its rows, and the turns that it may take."""
_SLACK = 1e-6
"""Of a budget, left unspent so that rounding cannot take ε over it."""


def calibrated(plan: PrivacyPlan, sizes_and_turns: Iterable[Client]) -> PrivacyPlan:
    """Return the plan with the least noise that keeps every client within the budget."""
    settings, clients = plan.settings, list(sizes_and_turns)
    plan.require_honest_shares()
    if not settings.noisy:
        return plan
    by_steps = {plan.noisy_steps(*client): client for client in clients}
    likely_worst_first = [by_steps[steps] for steps in sorted(by_steps, key=lambda at: -(at[0] ** 2) * at[1])]
    if not any(turns for _, turns in clients):
        # Nothing trains, and the multiplier only says that there is noise.
        if settings.epsilon is None:
            raise SettingsError(
                "With rounds=0 nothing trains, so give privacy.epsilon and no noise_multiplier."
            )
        plan = _with_side_noise(replace(plan, multiplier=1.0), settings.epsilon)
    elif settings.epsilon is None:
        assert settings.noise_multiplier is not None
        plan = replace(plan, multiplier=settings.noise_multiplier)
        spent = max(plan.epsilon(*client) for client in likely_worst_first)
        plan = _with_side_noise(plan, min(max(spent, 0.01), 1000))
    elif settings.trust == "local" and settings.accounting == "tight":
        plan = _with_side_noise(plan, settings.epsilon)
        plan = _with_client_multipliers(plan, likely_worst_first, settings.epsilon)
    else:
        plan = _with_shared_multiplier(
            _with_side_noise(plan, settings.epsilon), likely_worst_first, settings.epsilon
        )
    if any(budget.over == Over.TEST for budget in plan.side.values()):
        in_training = (plan.for_client(*client).epsilon(*client) for client in likely_worst_first)
        plan = _with_test_noise(plan, settings.epsilon or max(in_training))
    return replace(plan, count_error=_count_error(plan, clients)) if plan.adaptive else plan


def _with_side_noise(plan: PrivacyPlan, epsilon: float) -> PrivacyPlan:
    """Size the noise of the sums beside training, each for its share of `epsilon`."""
    from fedsim.privacy import accounting

    name, multipliers = plan.settings.mechanism, {}
    for kind, count in plan.side_counts.items():
        if plan.side[kind].over == Over.TEST:
            continue
        share = plan.side[kind].share * epsilon
        if name == "gaussian":
            multipliers[kind] = accounting.rough_multiplier(name, share, plan.settings.delta, count, 1)
        else:
            multipliers[kind] = count / share
    return replace(plan, side_multipliers=multipliers)


def _with_test_noise(plan: PrivacyPlan, epsilon: float) -> PrivacyPlan:
    """Share out, among the sums over test rows, what the sums over all rows leave of `epsilon`.

    A release costs 1 / multiplier of a Laplace ε, and the square of that of a Gaussian budget.
    """
    from fedsim.privacy import accounting

    name = plan.settings.mechanism
    power, whole = 1, epsilon
    if name == "gaussian":
        power, whole = 2, accounting.rough_multiplier(name, epsilon, plan.settings.delta, 1, 1) ** -2
    left = whole * (1 - _SLACK) - sum(
        plan.side[kind].count / multiplier**power
        for kind, multiplier in plan.side_multipliers.items()
        if plan.side[kind].over == Over.ALL
    )
    tests = {kind: budget for kind, budget in plan.side.items() if budget.over == Over.TEST}
    unit = left / sum(budget.share**power for budget in tests.values())
    multipliers = {
        kind: (budget.count / unit) ** (1 / power) / budget.share for kind, budget in tests.items()
    }
    return replace(plan, side_multipliers=plan.side_multipliers | multipliers)


def _spend(plan: PrivacyPlan, client: Client, multiplier: float) -> float:
    """Compute the ε that a client spends at this noise multiplier."""
    return replace(plan, multiplier=multiplier).epsilon(*client)


def _with_shared_multiplier(plan: PrivacyPlan, clients: Sequence[Client], epsilon: float) -> PrivacyPlan:
    """Find one noise multiplier that is enough for every client."""
    from fedsim.privacy import accounting

    name, delta = plan.settings.mechanism, plan.settings.delta
    if plan.settings.accounting == "basic":
        most = max(plan.noisy_steps(*client)[1] for client in clients)
        plan = replace(plan, multiplier=accounting.basic_multiplier(name, epsilon, delta, most))
    for client in clients:
        if plan.epsilon(*client) > epsilon:
            rate, count = plan.noisy_steps(*client)
            guess = plan.multiplier or accounting.rough_multiplier(name, epsilon, delta, count, rate)
            least = accounting.least_multiplier(partial(_spend, plan, client), epsilon, guess)
            plan = replace(plan, multiplier=least)
    return plan


def _with_client_multipliers(plan: PrivacyPlan, clients: Sequence[Client], epsilon: float) -> PrivacyPlan:
    """Find a noise multiplier for each client. Each is the guess for the next, scaled by rate * √count."""
    from fedsim.privacy import accounting

    last = plan.noisy_steps(*clients[0])
    multipliers = {last: _with_shared_multiplier(plan, clients[:1], epsilon).multiplier}
    for client in clients[1:]:
        rate, count = plan.noisy_steps(*client)
        if count:
            guess = multipliers[last] * rate / last[0] * math.sqrt(count / last[1])
            last = rate, count
            multipliers[last] = accounting.nearly_least_multiplier(
                partial(_spend, plan, client), epsilon, guess
            )
    return replace(
        plan,
        multiplier=max(multipliers.values()),
        client_multipliers=multipliers if len(multipliers) > 1 else {},
    )


def _count_error(plan: PrivacyPlan, clients: Sequence[Client]) -> float:
    """Estimate the SD of the noised share of norms within the clip, in a round of typical clients.

    It sets how fast an adaptive clip may move, and has no part in ε.
    """
    variance, counted = plan.whole.noise_sd**2, float(plan.least_replies)
    if not plan.pooled:
        variance = plan.least_replies * fmean(
            plan.for_client(rows, turns).whole.noise_sd ** 2 * plan.noisy_steps(rows, 1)[1]
            for rows, turns in clients
        )
    if plan.by_record:
        counted *= fmean(rows for rows, _ in clients) * (1 if plan.pooled else plan.local_epochs)
    return math.sqrt(variance) / (2 * plan.count_weight * plan.clip * counted)
