"""An embedding of each item's title."""

import torch
import torch.nn.functional as F
from torch import Tensor

from vrec.methods.interface import FitStage, Inputs, MapStage, Output, RowMapper, Stage
from vrec.model.backbone import Backbone
from vrec.model.loading import load_language_model
from vrec.model.prefill import compute_mean_states
from vrec.model.prompt import tokenise
from vrec.model.settings import SCRATCH, BackboneSource, PromptSettings
from vrec.tensors import Tensors

TITLE_EMBEDDINGS = "title_embeddings"
_TEXT_WIDTH = 64


def embed_titles(source: BackboneSource) -> Stage:
    """The stage whose output is `embeddings` [items, any]."""
    if source.backbone == SCRATCH:
        return EmbedTitlesWithTfidf(name=TITLE_EMBEDDINGS)
    return EmbedTitlesWithBackbone(name=TITLE_EMBEDDINGS, source=source)


def standardised(embeddings: Tensor) -> Tensor:
    """Directions about their mean, with coordinates of about unit size."""
    directions = F.normalize(embeddings)
    return F.normalize(directions - directions.mean(0)) * embeddings.shape[1] ** 0.5


class _MeanState(RowMapper):
    def __init__(self, backbone: Backbone) -> None:
        super().__init__()
        self.backbone = backbone

    def forward(self, rows: Tensors) -> Tensors:
        return {"embeddings": compute_mean_states(rows["tokens"].cpu().numpy(), self.backbone)}


class EmbedTitlesWithBackbone(MapStage):
    """The pretrained backbone's final states, averaged over each title."""

    source: BackboneSource

    @property
    def needs(self) -> tuple[str, ...]:
        return ()

    def rows(self, inputs: Inputs) -> Tensors:
        return {
            "tokens": tokenise(inputs.catalogue.titles, self.source, PromptSettings(item="{title}"))["items"]
        }

    def mapper(self, inputs: Inputs) -> RowMapper:
        return _MeanState(Backbone(load_language_model(self.source)))


class EmbedTitlesWithTfidf(FitStage):
    """Latent semantic analysis of character n-grams, for a backbone that knows no language yet."""

    @property
    def needs(self) -> tuple[str, ...]:
        return ()

    def fit(self, inputs: Inputs) -> Output:
        from sklearn.feature_extraction.text import TfidfVectorizer
        from sklearn.utils.extmath import randomized_svd

        weights = TfidfVectorizer(analyzer="char_wb", ngram_range=(3, 4)).fit_transform(
            inputs.catalogue.titles
        )
        _, _, topics = randomized_svd(weights, _TEXT_WIDTH, random_state=0)
        return Output({"embeddings": torch.from_numpy(weights @ topics.T).float()})
