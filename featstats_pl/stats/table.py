"""Every statistic. A new one is a `Statistic` and a row here."""

from featstats_pl.stats.covariance import Covariance
from featstats_pl.stats.mean_and_variance import Groups, MeanAndVariance
from featstats_pl.stats.min_and_max import MinAndMax
from featstats_pl.stats.profile import Profile
from featstats_pl.stats.statistic import Statistic
from featstats_pl.stats.tokens import TokenCounts
from featstats_pl.stats.utterances import UtteranceRows

STATISTICS: tuple[type[Statistic], ...] = (
    MeanAndVariance,
    MinAndMax,
    Profile,
    TokenCounts,
    Covariance,
    Groups,
    UtteranceRows,
)
