"""What a recipe's `network` builds around the backbone that `model` names."""

from typing import ClassVar

from longtail.trainer.model.backbones import Backbone
from longtail.trainer.settings.parts import Part, register
from longtail.trainer.settings.schema import Config


@register("plain")
class Structure(Part):
    """A change to a backbone, such as adapters or experts. The base changes nothing.

    Parameters whose names contain `adapter` are trained under every `freeze` but `backbone`.
    """

    needs_head: ClassVar[str | None] = None

    def for_classes(self, classes: int) -> "Structure":
        """This part with the settings that depend on the number of classes filled in, as the model stores it."""
        return self

    def build(self, backbone: Backbone) -> Backbone:
        """The backbone to train, given the named one with its starting weights."""
        return backbone

    def notice(self, backbone: Backbone) -> str | None:
        """What the user should know of the backbone that `build` gave. It is printed when a new network starts."""
        return None

    def check(self, config: Config) -> None:
        """Raise a UserError if this cannot be built around `config.model`."""
