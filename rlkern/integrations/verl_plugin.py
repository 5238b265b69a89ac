"""verl imports this through the `verl.plugins` entry point. It only registers a name."""

from verl.trainer.ppo.core_algos import register_adv_est

from rlkern.integrations.verl import t2t_advantage

register_adv_est("t2t")(t2t_advantage)
