"""Deciding what `auto` means for `compile`, `fused_optimizer` and `overlap_copies` in a stage.

We may never have seen the user's GPU. So a long stage begins by trying each speed-up against the plain path, and keeps
it only if every rank finds it right and faster. Checkpoints record the choice, and a resumed stage keeps it.
"""

from contextlib import closing

import torch

from longtail.common.text import clipped
from longtail.trainer.config.recipe.stages import TrainingStage
from longtail.trainer.config.settings.base import Settings
from longtail.trainer.config.settings.schema import Config
from longtail.trainer.engine.session import Session
from longtail.trainer.engine.speedup_trials import EndedByAnotherRank, Rejected, Trials, set_compiled
from longtail.trainer.model.network import Network
from longtail.trainer.optim.optimizers import optimizer_component

# Each speed-up must make a step more than this many times as fast. Compiling has to repay its cost at every restart.
LEAST_GAIN = {"compile": 1.05, "fused_optimizer": 1.0, "overlap_copies": 1.0}
DEVICE_TYPE = "cuda"
SHORTEST_STAGE_MINUTES = 20
FEWEST_STEPS = 3000  # A stage with fewer steps counts as short, without being timed.
SHORT = "the stage is short"


class SpeedupChooser:
    """Chooses the speed-ups for one stage's network and teacher."""

    def __init__(self, session: Session, stage: TrainingStage, network: Network, teacher: Network | None) -> None:
        self._session, self._stage, self._network, self._teacher = session, stage, network, teacher
        self._steps = stage.total_steps(session.data.counts, session.config.batch_size)

    def choose(self, recorded: Settings | None = None) -> Settings:
        """Return `{"on": bool, "reason": str}` for each speed-up by name. Collective: call on all ranks.

        If `compile` is on, the two networks run compiled in training steps from now on.

        Args:
            recorded: An earlier result, if the stage is being resumed. Checkpoints before format 4 hold an empty one.
        """
        choices = {}
        for name in LEAST_GAIN:
            if (setting := getattr(self._session.config, name)) != "auto":
                choices[name] = _choice(setting, "the settings say so")
            elif obstacle := self._obstacle(name):
                choices[name] = _choice(False, obstacle)
            elif recorded is not None:
                choices[name] = recorded.get(name, _choice(False, "the stage began without it"))
        if choices.get("compile", {"on": True})["on"]:
            torch.compiler.reset()  # Otherwise an earlier stage's graph, which lacks this stage's hooks, is reused.
        if undecided := [name for name in LEAST_GAIN if name not in choices]:
            choices |= self._tried(undecided)
        set_compiled(self._network, self._teacher, choices["compile"]["on"])
        return choices

    def _obstacle(self, name: str) -> str | None:
        """Return the reason not to try a speed-up, if there is one."""
        session, stage, network = self._session, self._stage, self._network
        config, group = session.config, session.group
        obstacles = {
            "there is no GPU": group.device.type != DEVICE_TYPE,
            "the stage trains on cached features": stage.cache_features,
            SHORT: self._steps < FEWEST_STEPS,
            "a trial could overrun the time limit": session.recipe.time_limit is not None,
            "it is not tried with DeepSpeed": group.zero_stage is not None,
            "it is not tried with CUDA graphs": config.cuda_graphs,
        }
        if name == "compile":
            is_split = network.backbone.has_batch_norm and group.syncs_bn(config)
            obstacles["synchronised batch norm would break the graph at every layer"] = is_split
        if name == "fused_optimizer":
            obstacles["this optimiser has no fused form"] = not optimizer_component(stage.optimizer).can_fuse
            obstacles["fp16 fuses the optimiser in any case"] = network.autocast == torch.float16
        return next((reason for reason, applies in obstacles.items() if applies), None)

    def _tried(self, names: list[str]) -> Settings:
        session, stage = self._session, self._stage
        with closing(Trials(session, stage, self._network, self._teacher)) as trials:
            if max(session.group.gather(trials.eager_seconds)) * self._steps < 60 * SHORTEST_STAGE_MINUTES:
                return {name: _choice(False, SHORT) for name in names}
            session.log.say(
                f"{stage.name}: trying {', '.join(names)} against the plain path. This can take a few minutes."
            )
            choices = {}
            for name in names:
                session.stop_if_asked()
                choices[name] = choice = _vote(session.group.gather(_own_choice(name, trials)))
                session.log.say(f"{stage.name}: {name} is {'on' if choice['on'] else 'off'}: {choice['reason']}.")
        return choices


def with_speedups(config: Config, choices: Settings) -> Config:
    """Return the settings with each `auto` replaced by what `SpeedupChooser` chose."""
    return config.model_copy(update={name: choice["on"] for name, choice in choices.items()})


def _own_choice(name: str, trials: Trials) -> Settings | None:
    """Return this rank's choice, or None if another rank ended the trial."""
    try:
        plain, sped_up = getattr(trials, name)()
    except EndedByAnotherRank:
        return None
    except Rejected as rejection:
        return _choice(False, str(rejection))
    except Exception as error:  # The same steps ran on the plain path, so the speed-up is the cause.
        first_paragraph = str(error).strip().partition("\n\n")[0]
        return _choice(False, f"it failed with {type(error).__name__}: {clipped(first_paragraph, 300)}")
    return _choice(plain / sped_up > LEAST_GAIN[name], f"a step is {plain / sped_up:.2f} times as fast with it")


def _vote(by_rank: list[Settings | None]) -> Settings:
    """Return the first objection, which names its rank, or rank 0's choice if there is none."""
    cast = {rank: choice for rank, choice in enumerate(by_rank) if choice}
    for rank, choice in cast.items():
        if not choice["on"]:
            return _choice(False, f"on rank {rank}, {choice['reason']}") if len(by_rank) > 1 else choice
    return cast[0]


def _choice(is_on: bool, reason: str) -> Settings:
    return {"on": is_on, "reason": reason}
