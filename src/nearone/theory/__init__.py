"""The paper's bounds and their generalisations, as pure functions of the constants."""

from nearone.theory.baselines import cauchy_schwarz, lipschitz_adam, lipschitz_sgd
from nearone.theory.complexity import StepsNeeded, steps_needed
from nearone.theory.inputs import Constants, Measure, Settings
from nearone.theory.paper import StepMean, corollary, theorem
from nearone.theory.terms import Terms
from nearone.theory.window import Window
from nearone.theory.window_bounds import general, lean

__all__ = [
    "Constants",
    "Measure",
    "Settings",
    "StepMean",
    "StepsNeeded",
    "Terms",
    "Window",
    "cauchy_schwarz",
    "corollary",
    "general",
    "lean",
    "lipschitz_adam",
    "lipschitz_sgd",
    "steps_needed",
    "theorem",
]
