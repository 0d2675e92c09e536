"""Memento's learned retriever: the chance that an episode succeeds if it is shown a case."""

import copy
import json

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from rlhf.experience.embedder import Embedder

_HIDDEN = 512
_EPOCHS = 3
_LEARNING_RATE = 2e-5
_BATCH = 16
_EXAMPLES = "examples.json"
_WEIGHTS = "retriever.weights"  # vLLM would load a *.safetensors as the model's


def retriever_loss(logits: Tensor, labels: Tensor, positive_weight: float) -> Tensor:
    """The cross-entropy of [examples, 2], in which successes weigh more where they are rare."""
    losses = nn.functional.cross_entropy(logits, labels, reduction="none")
    return (losses * torch.where(labels == 1, positive_weight, 1.0)).mean()


class LearnedRetriever:
    """A copy of the embedder, and a small network on its vectors of a case and of the task."""

    def __init__(self, embedder: Embedder) -> None:
        self._embedder = embedder
        self.is_trained = False
        self.examples: list[tuple[str, str, bool]] = []  # a case, a task, and whether it succeeded
        with torch.random.fork_rng():
            torch.manual_seed(0)
            head = nn.Sequential(nn.Linear(2 * embedder.width, _HIDDEN), nn.ReLU(), nn.Linear(_HIDDEN, 2))
        self._parts = nn.ModuleDict({"encoder": copy.deepcopy(embedder.model), "head": head})

    @torch.no_grad()
    def chances(self, cases: list[str], task: str) -> np.ndarray:
        """For each case, the chance of a success."""
        return self._logits([(each, task) for each in cases]).softmax(1)[:, 1].numpy()

    @torch.enable_grad()
    def train(self, seed: int) -> None:
        """Learns from the examples so far, and forgets them. It waits until they have both labels."""
        if not 0 < (successes := sum(label for *_, label in self.examples)) < len(self.examples):
            return
        weight = max(1.0, len(self.examples) / successes - 1)
        random = np.random.default_rng(seed)
        optimizer = torch.optim.AdamW(self._parts.parameters(), _LEARNING_RATE)
        for _ in range(_EPOCHS):
            order = [self.examples[each] for each in random.permutation(len(self.examples))]
            for batch in (order[start : start + _BATCH] for start in range(0, len(order), _BATCH)):
                labels = torch.tensor([int(each[2]) for each in batch])
                retriever_loss(self._logits([each[:2] for each in batch]), labels, weight).backward()
                optimizer.step()
                optimizer.zero_grad()
        self.examples = []
        self.is_trained = True

    def files(self) -> dict[str, bytes]:
        """Its weights once it has been trained, and the examples that wait."""
        weights = {_WEIGHTS: safetensors.torch.save(self._parts.state_dict())} if self.is_trained else {}
        return {_EXAMPLES: json.dumps(self.examples).encode(), **weights}

    def restore(self, files: dict[str, bytes]) -> None:
        """Takes back what `files` gave, if the earlier run had a learned retriever."""
        self.examples = [tuple(each) for each in json.loads(files.get(_EXAMPLES, "[]"))]
        self.is_trained = _WEIGHTS in files
        if self.is_trained:
            self._parts.load_state_dict(safetensors.torch.load(files[_WEIGHTS]))

    def _logits(self, pairs: list[tuple[str, str]]) -> Tensor:
        texts = dict.fromkeys(text for pair in pairs for text in pair)
        vectors = {text: self._embedder.pooled(text, self._parts["encoder"]) for text in texts}
        return self._parts["head"](
            torch.stack([torch.cat([vectors[case], vectors[task]]) for case, task in pairs])
        )
