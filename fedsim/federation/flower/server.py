"""The server's round: the strategy configures it, the clients reply, the strategy aggregates."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
from flwr.app import Message, MessageType, RecordDict
from flwr.common import (
    EvaluateIns,
    FitIns,
    Parameters,
    bytes_to_ndarray,
    ndarrays_to_parameters,
    parameters_to_ndarrays,
)
from flwr.server import SimpleClientManager
from flwr.server.strategy import Strategy
from flwr.serverapp import Grid
from safetensors.numpy import load

from fedsim.errors import SettingsError, TrainingError
from fedsim.federation.client import BUFFERS, CLIP, ROUND
from fedsim.federation.flower import compat
from fedsim.federation.flower.central_dp import PrivateMean
from fedsim.federation.flower.dp_wrappers import clipping_mods
from fedsim.federation.flower.grids import REFUSED
from fedsim.federation.flower.masked_sums import masked_exchange
from fedsim.federation.flower.message_api import too_few_clients
from fedsim.federation.flower.packing import (
    aggregate_fit,
    from_tensor,
    pack_instructions,
    to_tensor,
    unpack_result,
)
from fedsim.federation.flower.stages import Totals, bare_totals, require_all
from fedsim.federation.flower.strategies import lacking_evaluate_fn, wants_client_scores
from fedsim.federation.loop import Traffic, require_finite
from fedsim.federation.sampling import Cohorts
from fedsim.federation.transforms import Compress
from fedsim.models.family import ServerStep, StagedStep, WeightLayout
from fedsim.privacy.steps import SecureSum, ServerSteps
from fedsim.runtime.seeds import Seed, generator, seeded_globals
from fedsim.store.records import arrays_to_bytes
from fedsim.types import ArrayDict


@dataclass(frozen=True, kw_only=True)
class ServerProgram:
    """All that the server knows beside the messages. Of clients, it knows numbers and declared sizes.

    There is a `server_step` where clients send sums. Its own noise comes from `secret`.
    """

    layout: WeightLayout
    server_step: ServerStep | None
    privacy: ServerSteps
    cohorts: Cohorts
    sizes: Sequence[int]
    seed: int
    secret: Seed
    may_diverge: bool
    compression: Compress | None = None
    pairwise_masks: bool = False
    """Whether a secure sum comes under the masks of real sites, and not by SecAgg+."""


class NoReply(Exception):
    """A client's dropout or refusal, as a strategy finds it among its failures."""

    def __init__(self, reply: Message) -> None:
        super().__init__(reply.error.reason)
        self.client = reply.metadata.src_node_id
        self.refused = reply.error.code == REFUSED


class _Cohort(SimpleClientManager):
    """This round's clients. No more will come, so a wait or a sample that is too large is an error."""

    def __init__(self, proxies: Sequence[compat.GridClientProxy]) -> None:
        super().__init__()
        self.clients = {proxy.cid: proxy for proxy in proxies}

    def wait_for(self, num_clients: int, timeout: int = 0) -> bool:
        if num_clients > len(self):
            raise too_few_clients(len(self))
        return True

    def sample(self, num_clients: int, min_num_clients: int | None = None, criterion: Any = None) -> list:
        self.wait_for(num_clients)
        return super().sample(num_clients, min_num_clients, criterion)


def _size(parameters: Parameters, extras: dict[str, Any]) -> int:
    """Count the bytes of a message's arrays, and of any bytes among its `extras`."""
    return sum(map(len, parameters.tensors)) + sum(
        len(value) for value in extras.values() if isinstance(value, bytes)
    )


def _mean_train_loss(results: list) -> float | None:
    """Average the clients' training losses by size. Under privacy no client reports one."""
    reporting = [reply for _, reply in results if "train_loss" in reply.metrics]
    losses = [reply.metrics["train_loss"] for reply in reporting]
    sizes = [reply.num_examples for reply in reporting]
    return float(np.average(losses, weights=sizes)) if sum(sizes) else None


def _numbers(prefix: str, metrics: Mapping[str, Any] | None, loss: float | None = None) -> dict[str, float]:
    """Name the numbers among what a strategy returned, as columns of the history."""
    returned = {"loss": loss, **(metrics or {})}
    return {f"{prefix}_{name}": float(value) for name, value in returned.items() if isinstance(value, Real)}


class Server:
    """Runs a strategy's rounds over a Flower Grid, which is its only way to the clients."""

    def __init__(self, grid: Grid, strategy: Strategy, program: ServerProgram) -> None:
        self._grid, self._program = grid, program
        self._layout, self._privacy = program.layout, program.privacy
        members = program.cohorts.members.tolist()
        self._proxies = {client: compat.GridClientProxy(client, grid, compat.RUN_ID) for client in members}
        self._evaluates = wants_client_scores(strategy) and self._privacy.gets_statistics
        self._has_mods = bool(clipping_mods(strategy))
        for nested in lacking_evaluate_fn(strategy):
            nested.evaluate_fn = self._training_loss
        if mean := self._privacy.mean:
            stepping: dict[str, Any] = {"server_step": program.server_step, "names": program.layout.shared}
            strategy = PrivateMean(strategy, mean, seed=program.secret, fold=program.cohorts.fold, **stepping)
        self.strategy = strategy
        self._replies: list = []
        self._count = 0.0
        self.train_loss: float | None = None
        self.strategy_metrics: dict[str, float] = {}
        """The numbers that the strategy returned in the last round."""
        self.clip = self._privacy.follow.first if self._privacy.follow else None
        """The next round's, where it is adaptive."""

    def begin(self, weights: ArrayDict) -> ArrayDict:
        """Return the start weights: the strategy's, if it has any."""
        with seeded_globals(self._draws(0)):
            initial = self.strategy.initialize_parameters(self._everyone())
            start = weights if initial is None else self._weights(initial, self._layout.buffers_of(weights))
            self.strategy.evaluate(0, self._parameters(start))
        return start

    def advance(self, weights: ArrayDict, server_round: int) -> tuple[ArrayDict, Traffic]:
        """Run one round: configure it, collect the clients' replies, aggregate and evaluate."""
        self.strategy_metrics = {}
        if isinstance(step := self._program.server_step, StagedStep):
            return self._advance_in_stages(step, weights, server_round)
        with seeded_globals(self._draws(server_round)):
            cohort = _Cohort([self._proxies[client] for client in self._program.cohorts.asked(server_round)])
            instructions = self._with_round_config(
                self._choose(weights, server_round, cohort), weights, server_round
            )
            results, failures = self._exchange(instructions, server_round)
            self.train_loss = _mean_train_loss(results)
            traffic = Traffic(
                clients=len(results),
                refused=sum(failure.refused for failure in failures),
                bytes_up=sum(self._bytes_sent(reply) for _, reply in results),
                bytes_down=sum(_size(ins.parameters, ins.config) for _, ins in instructions),
                released=False,
                clip=self.clip,
            )
            results = self._decompressed(results, instructions)
            self._replies = [(proxy, replace(reply)) for proxy, reply in results]
            buffers = self._mean_buffers(results) or self._layout.buffers_of(weights)
            aggregated = None
            if results or self._privacy.noises_empty_rounds:
                aggregated = self._aggregate(server_round, results, list(failures))
            if aggregated is not None:
                weights = self._weights(aggregated, buffers)
                if not self._program.may_diverge:
                    require_finite(0, weights, f"at the server in round {server_round}")
            self._evaluate(weights, server_round, cohort)
        return weights, replace(traffic, released=aggregated is not None)

    def _advance_in_stages(
        self, step: StagedStep, weights: ArrayDict, server_round: int
    ) -> tuple[ArrayDict, Traffic]:
        """Run a round that takes several exchanges of sums, such as the growing of a tree."""
        state: ArrayDict = {}
        up = down = 0
        while not down or step.unfinished(weights):
            totals = self._totals(step, weights, server_round)
            weights, state = step(weights, totals.sums, state, server_round - 1)
            up, down = up + totals.bytes_up, down + totals.bytes_down
        with seeded_globals(self._draws(server_round)):
            self._evaluate(weights, server_round, self._everyone())
        return weights, Traffic(len(self._proxies), 0, up, down, released=True)

    def _totals(self, step: StagedStep, weights: ArrayDict, server_round: int) -> Totals:
        """Collect one stage's sums over all clients, through secure aggregation if the plan says so."""
        terms, unmask, like = self._privacy.secure_sum, self._privacy.mean, step.sums_like(weights)
        if not (terms and unmask):
            return bare_totals(self._grid, list(self._proxies), weights, like, server_round)
        step.require_room(weights, int(sum(self._program.sizes)), masked_clients=len(self._proxies))
        ins = FitIns(self._parameters(weights), {ROUND: server_round})
        with seeded_globals(draws := self._draws(server_round)):
            instructions = [(proxy, ins) for proxy in self._proxies.values()]
            replies = [reply for _, reply in self._exchange_securely(instructions, server_round, terms)]
        require_all(len(replies), len(instructions), server_round)
        sent = (dict(zip(like, parameters_to_ndarrays(reply.parameters), strict=True)) for reply in replies)
        up, down = sum(map(self._bytes_sent, replies)), _size(ins.parameters, {}) * len(replies)
        return Totals(unmask(sent, like, 1, draws), up, down)

    def received(self) -> dict[int, ArrayDict]:
        """Return the weights that each client sent in the last round."""
        return {proxy.node_id: self._weights(reply.parameters, {}) for proxy, reply in self._replies}

    def turns(self) -> dict[int, int]:
        """Ask each client how many turns it took. A halted secure sum hides some from the server."""
        asked = (Message(RecordDict(), client, MessageType.QUERY, group_id="0") for client in self._proxies)
        replies: Any = self._grid.send_and_receive(asked)
        return {reply.metadata.src_node_id: reply.content["ledger"]["turns"] for reply in replies}

    def _aggregate(self, server_round: int, results: list, failures: list) -> Parameters | None:
        """Update an adaptive clip, and let the strategy aggregate the replies."""
        program, follow, clip = self._program, self._privacy.follow, self.clip
        if follow and clip:
            if isinstance(self.strategy, PrivateMean):
                self.strategy.clip = clip
            rows = sum(program.sizes[proxy.node_id] for proxy, _ in results)
            draws = generator(program.secret, "server's count noise", program.cohorts.fold, server_round)
            self.clip = follow(clip, self._count, rows, draws)
        aggregated, metrics = aggregate_fit(self.strategy, server_round, results, failures)
        self.strategy_metrics |= _numbers("strategy_fit", metrics)
        return aggregated

    def _without_counts(self, results: list) -> list:
        """Take the adaptive clip's count off the end of each reply, and keep their sum.

        No strategy sees the counts.
        """
        if self.clip is None:
            return results
        self._count = sum(bytes_to_ndarray(reply.parameters.tensors[-1]).item() for _, reply in results)
        return [
            (proxy, replace(reply, parameters=replace(sent, tensors=sent.tensors[:-1])))
            for proxy, reply in results
            for sent in [reply.parameters]
        ]

    def _decompressed(self, results: list, instructions: list) -> list:
        """Turn compressed replies into whole weights, which strategies take."""
        if not (compression := self._program.compression):
            return results
        sent = {proxy.cid: ins.parameters for proxy, ins in instructions}
        whole = []
        for proxy, reply in results:
            weights = compression.restored(*map(parameters_to_ndarrays, (reply.parameters, sent[proxy.cid])))
            whole.append((proxy, replace(reply, parameters=ndarrays_to_parameters(weights))))
        return whole

    def _draws(self, server_round: int) -> np.random.Generator:
        return generator(self._program.seed, "strategy", self._program.cohorts.fold, server_round)

    def _everyone(self) -> _Cohort:
        return _Cohort(list(self._proxies.values()))

    def _parameters(self, weights: ArrayDict) -> Parameters:
        return Parameters(list(map(to_tensor, self._layout.shared_of(weights).values())), "numpy.ndarray")

    def _weights(self, parameters: object, buffers: ArrayDict) -> ArrayDict:
        """Assemble the model's weights from a strategy's parameters and the buffers."""
        if not isinstance(parameters, Parameters):
            raise TrainingError(
                f"The strategy {type(self.strategy).__name__} must return flwr.common.Parameters, not a "
                f"{type(parameters).__name__}: use ndarrays_to_parameters."
            )
        return self._layout.assembled(list(map(from_tensor, parameters.tensors)), buffers)

    def _bytes_sent(self, reply: Any) -> int:
        """Count the bytes that a client uploaded for this reply."""
        if self._privacy.secure_sum is None:
            return _size(reply.parameters, reply.metrics)
        # SecAgg+ masks a number in 64 bits, and a real site in 128. The traffic in keys is left out.
        width = 16 if self._program.pairwise_masks else 8
        return width * sum(array.size for array in parameters_to_ndarrays(reply.parameters))

    def _choose(self, weights: ArrayDict, server_round: int, cohort: _Cohort) -> list:
        """Let the strategy configure the round, and check its choice of clients."""
        offered = self._everyone() if self._privacy.hides_cohort else cohort
        chosen = self.strategy.configure_fit(server_round, self._parameters(weights), offered)
        times = Counter(proxy.cid for proxy, _ in chosen)
        if max(times.values(), default=0) > 1:
            raise SettingsError(f"The strategy asked client {times.most_common(1)[0][0]} twice in one round.")
        if offered is cohort:
            return chosen
        if len(chosen) < len(offered):
            raise SettingsError(
                "Under privacy.unit=client the noise is sized for the clients that fedsim draws, and the "
                "strategy left some out. Set `participation` in place of the strategy's own sampling."
            )
        return [(proxy, ins) for proxy, ins in chosen if proxy.cid in cohort.clients]

    def _with_round_config(self, chosen: list, weights: ArrayDict, server_round: int) -> list:
        """Add fedsim's entries to each instruction's config: the round, the clip and the buffers."""
        extras: dict[str, Any] = {ROUND: server_round} | ({} if self.clip is None else {CLIP: self.clip})
        if self._privacy.gets_statistics and (buffers := self._layout.buffers_of(weights)):
            extras[BUFFERS] = arrays_to_bytes(buffers)
        distinct = {id(ins): ins for _, ins in chosen}  # Most strategies send all clients the same.
        addressed = {key: replace(ins, config={**ins.config, **extras}) for key, ins in distinct.items()}
        return [(proxy, addressed[id(ins)]) for proxy, ins in chosen]

    def _exchange(self, instructions: list, server_round: int) -> tuple[list, list[NoReply]]:
        """Send the instructions to train, and return the results and the failures."""
        if self._privacy.secure_sum:
            return self._exchange_securely(instructions, server_round, self._privacy.secure_sum), []
        fits = [ins for _, ins in instructions]
        contents = [compat.pack_fit(ins, True) for ins in fits] if self._has_mods else pack_instructions(fits)
        unpack: Any = partial(compat.unpack_fit, keep_input=True) if self._has_mods else unpack_result
        replies = self._send(instructions, contents, MessageType.TRAIN, server_round)
        results = [
            (self._proxies[reply.metadata.src_node_id], unpack(reply.content))
            for reply in replies
            if reply.has_content()
        ]
        return self._without_counts(results), [NoReply(reply) for reply in replies if reply.has_error()]

    def _exchange_securely(self, instructions: list, server_round: int, terms: SecureSum) -> list:
        """Send the instructions to train under secure aggregation, and return the results.

        Masked messages carry no sizes, and updates in place of weights. The replies get both back.
        """
        if self._program.pairwise_masks:
            results = masked_exchange(self._grid, instructions, server_round)
        else:
            from fedsim.federation.flower.secagg import secure_exchange

            results = secure_exchange(self._grid, instructions, server_round, terms.at(self.clip))
        results, sizes = self._without_counts(results), self._program.sizes
        if self._program.server_step or not results:
            return [(proxy, replace(reply, num_examples=sizes[proxy.node_id])) for proxy, reply in results]
        start, update = (parameters_to_ndarrays(pairs[0][1].parameters) for pairs in (instructions, results))
        weights = ndarrays_to_parameters([a + b for a, b in zip(start, update, strict=True)])
        return [(proxy, replace(reply, parameters=weights)) for proxy, reply in results]

    def _send(self, instructions: list, contents: list, kind: str, server_round: int) -> list[Message]:
        """Send each content to its instruction's client, and collect the replies."""
        messages = (
            Message(content, proxy.node_id, kind, group_id=str(server_round))
            for (proxy, _), content in zip(instructions, contents, strict=True)
        )
        return list(self._grid.send_and_receive(messages))

    def _ask_for_scores(self, instructions: list, server_round: int) -> list[Message]:
        contents = [compat.pack_evaluate(ins, True) for _, ins in instructions]
        return self._send(instructions, contents, MessageType.EVALUATE, server_round)

    def _mean_buffers(self, results: list) -> ArrayDict:
        """Average the clients' buffers, such as BatchNorm's statistics, by size whatever the strategy."""
        sent = [load(reply.metrics.pop(BUFFERS)) for _, reply in results if BUFFERS in reply.metrics]
        sizes = [reply.num_examples for _, reply in results]
        means = {}
        for name, first in sent[0].items() if sent else ():
            mean = np.average([buffers[name] for buffers in sent], axis=0, weights=sizes)
            means[name] = mean if first.dtype.kind == "f" else np.rint(mean)
        return means

    def _evaluate(self, weights: ArrayDict, server_round: int, cohort: _Cohort) -> None:
        """Run the strategy's evaluation at the server, and on the clients if it uses their scores."""
        parameters = self._parameters(weights)
        loss, metrics = self.strategy.evaluate(server_round, parameters) or (None, None)
        self.strategy_metrics |= _numbers("strategy_server", metrics, loss)
        if self._evaluates and (chosen := self.strategy.configure_evaluate(server_round, parameters, cohort)):
            instructions = self._with_round_config(chosen, weights, server_round)
            replies = self._ask_for_scores(instructions, server_round)
            results: list = [
                (self._proxies[reply.metadata.src_node_id], compat.unpack_evaluate(reply.content))
                for reply in replies
            ]
            loss, metrics = self.strategy.aggregate_evaluate(server_round, results, []) or (None, None)
            self.strategy_metrics |= _numbers("strategy_evaluate", metrics, loss)

    def _training_loss(self, server_round: int, parameters: list, config: dict) -> tuple[float, dict]:
        """Average the loss over all clients' training rows, as an `evaluate_fn` for QFedAvg."""
        weights = self._layout.assembled(parameters, {})
        everyone = [(proxy, EvaluateIns(self._parameters(weights), {})) for proxy in self._proxies.values()]
        replies = self._ask_for_scores(everyone, server_round)
        scores = [compat.unpack_evaluate(reply.content) for reply in replies]
        return float(
            np.average([score.loss for score in scores], weights=[score.num_examples for score in scores])
        ), {}
