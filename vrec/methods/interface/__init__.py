"""What a method implements, and all that the platform knows of it."""

from vrec.methods.interface.method import Facts, Method
from vrec.methods.interface.objective import Objective, RowCosts, Schedule
from vrec.methods.interface.recommender import Candidates, Check, LatentRecommender, Ranking, Recommender
from vrec.methods.interface.stages import (
    INITIAL,
    FitStage,
    Inputs,
    MapStage,
    Output,
    RankingStage,
    RowMapper,
    Stage,
    TrainStage,
)

__all__ = [
    "INITIAL",
    "Candidates",
    "Check",
    "Facts",
    "FitStage",
    "Inputs",
    "LatentRecommender",
    "MapStage",
    "Method",
    "Objective",
    "Output",
    "Ranking",
    "RankingStage",
    "Recommender",
    "RowCosts",
    "RowMapper",
    "Schedule",
    "Stage",
    "TrainStage",
]
