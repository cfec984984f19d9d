"""The undo history. One stack covers all images and the class list, so undo always reverts the last action."""

import collections
from typing import Literal, NamedTuple

from pcnet_jax.app.annotations import ImageState
from pcnet_jax.app.edits import Action

Direction = Literal["undo", "redo"]

_MAX_UNDO_COUNT = 200
_RECENT_AGREEMENT_COUNT = 5
_ACTION_DESCRIPTIONS: dict[Action, str] = {
    "outline": "outlining an object",
    "add": "adding to an object",
    "remove": "removing part of an object",
    "alternative": "choosing another outline",
    "brush": "a brush stroke",
    "erase": "an eraser stroke",
    "delete": "deleting an object",
    "reclass": "changing an object's class",
    "confirm": "the confirmation",
    "nothing": "“Nothing here”",
}


class ImageChange(NamedTuple):
    """An edit of one image. `agreement` is the IoU of a confirmation with the suggestion that it started from."""

    image_index: int
    action: Action
    before: ImageState
    after: ImageState
    agreement: float | None

    def describe(self, image_name: str) -> str:
        return f"{_ACTION_DESCRIPTIONS[self.action]} in {image_name}"


class ClassCommand(NamedTuple):
    """A change to the class `name`. `value` is its new name or color."""

    action: Literal["add", "rename", "remove", "colour"]
    name: str
    value: str = ""


class ClassChange(NamedTuple):
    """An applied `command`, and the `inverse` that undoes it."""

    command: ClassCommand
    inverse: ClassCommand

    def describe(self) -> str:
        action, name, value = self.command
        descriptions = {"add": f"adding the class {name}", "rename": f"renaming {name} to {value}"}
        return descriptions.get(action, f"changing the colour of {name}")


Change = ImageChange | ClassChange


class History:
    """The undo and redo stacks. It is not thread-safe, apart from `get_recent_agreements`."""

    def __init__(self) -> None:
        self._stacks: dict[Direction, collections.deque[Change]] = {
            "undo": collections.deque(maxlen=_MAX_UNDO_COUNT),
            "redo": collections.deque(),
        }

    def record(self, change: Change) -> None:
        self._stacks["undo"].append(change)
        self._stacks["redo"].clear()

    def peek(self, direction: Direction) -> Change | None:
        """Returns the change that the next undo or redo applies, without removing it."""
        return self._stacks[direction][-1] if self._stacks[direction] else None

    def advance(self, direction: Direction) -> None:
        """Moves the change that `peek` returned to the other stack, once it is applied."""
        self._stacks["redo" if direction == "undo" else "undo"].append(self._stacks[direction].pop())

    def discard_image(self, image_index: int) -> None:
        """Removes the image's changes from both stacks."""
        for stack in self._stacks.values():
            remaining = [c for c in stack if not (isinstance(c, ImageChange) and c.image_index == image_index)]
            stack.clear()
            stack.extend(remaining)

    def clear(self) -> None:
        for stack in self._stacks.values():
            stack.clear()

    def get_recent_agreements(self) -> list[float]:
        """Returns the agreements of the last few confirmations that have not been undone."""
        changes = (change for change in self._stacks["undo"].copy() if isinstance(change, ImageChange))
        agreements = [change.agreement for change in changes if change.agreement is not None]
        return agreements[-_RECENT_AGREEMENT_COUNT:]
