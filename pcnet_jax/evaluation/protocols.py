"""Published protocols for sampling and scoring few-shot episodes."""

import dataclasses


@dataclasses.dataclass(frozen=True, kw_only=True)
class EvaluationProtocol:
    """How episodes are sampled and scored. The field names are the keys of `protocol_settings` in scores.json.

    Attributes:
        episodes: the number of episodes for each fold and seed.
        queries: the maximum number of consecutive episodes of a class that share a support set.
        seeds: the number of consecutive seeds whose episodes are pooled.
        images: the image split to evaluate on: "all", "train" or "test".
        min_pixels: the minimum area of a class in a query or support image.
        random_queries: whether queries are sampled at random, rather than cycled through.
        with_replacement: whether a support set may contain an image more than once.
        network_size: whether masks are scored at the network's input size, rather than at the query's original size.
        whole_classes: whether a split list of class names overrides `episodes`, so that each image of those classes
            is the query once.
    """

    episodes: int = 1000
    queries: int = 1
    seeds: int = 1
    images: str = "all"
    min_pixels: int = 1
    random_queries: bool = False
    with_replacement: bool = False
    network_size: bool = False
    whole_classes: bool = False


PROTOCOLS = {
    "default": EvaluationProtocol(),
    "pcnet": EvaluationProtocol(episodes=500, images="test", random_queries=True, network_size=True),
    "hsnet": EvaluationProtocol(with_replacement=True, network_size=True, whole_classes=True),
    "pfenet": EvaluationProtocol(seeds=5, min_pixels=2048),
}
PROTOCOLS |= {"dcama": PROTOCOLS["hsnet"], "bam": PROTOCOLS["pfenet"], "hdmnet": PROTOCOLS["pfenet"]}


def resolve_protocol(name: str, *, queries: int, images: str | None, episodes: int | None) -> EvaluationProtocol:
    """Returns the named protocol with overrides applied. An override of None keeps the protocol's value."""
    protocol = dataclasses.replace(PROTOCOLS[name], queries=queries, images=images or PROTOCOLS[name].images)
    return dataclasses.replace(protocol, episodes=episodes, whole_classes=False) if episodes else protocol
